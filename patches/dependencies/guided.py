"""The guided-decoding packages."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch


@patch(
    "dependencies.guided_imports",
    "vllm.model_executor.guided_decoding.get_local_guided_decoding_logits_processor",
    expect="(guided_decoding_backend, guided_options, tokenizer)",
)
def guided_imports(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """For `LLM.generate`, import outlines without pyairports, and the enforcer on new transformers.

    It also bounds outlines' cache on disk. `serving.guides` does the same for the server.
    """
    from vllm_hijack.runtime.serving import drift

    def build(guided_decoding_backend: str, guided_options: Any, tokenizer: Any) -> Any:
        drift.prepare(guided_decoding_backend, bool(guided_options.guided_grammar))
        return wrapped(guided_decoding_backend, guided_options, tokenizer)

    return build(*args, **kwargs)
