"""Imports of vLLM's model classes."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch


@patch(
    "registry.old_names",
    "vllm.model_executor.models.ModelRegistry._try_load_model_cls",
    expect="(model_arch)",
)
def old_names(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Let LLaVA, Qwen2-VL and their kin import names that newer transformers has dropped."""
    from vllm_hijack.models.imports import with_old_names

    return with_old_names(lambda: wrapped(*args, **kwargs))
