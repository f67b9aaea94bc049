"""transformers 5, beside a vLLM and a torch that were made for transformers 4."""

from __future__ import annotations

from typing import Any

from vllm_hijack import PatchError, around, patch
from vllm_hijack.compat import dependencies


@patch(
    "dependencies.old_torch",
    "transformers.utils.import_utils.is_torch_available",
    how="decorate",
    expect="()",
)
def old_torch(original: Any) -> Any:
    """Run transformers 5 on a torch before 2.6, which it would turn off.

    Its modules are lent the names that such a torch lacks as they are imported, which may be before
    vLLM is. No other package sees those names. `undo()` can't take them back.
    """
    if dependencies.torch_is_too_old() and not original():
        raise PatchError(
            f"{dependencies.named('transformers')} was imported first, and has turned "
            f"{dependencies.named('torch')} off. Import vllm_hijack before transformers, or set "
            "VLLM_HIJACK_PROFILE"
        )
    return original


@around("dependencies.old_tokenizer", "vllm.transformers_utils.tokenizer.get_cached_tokenizer")
def old_tokenizer(original: Any, tokenizer: Any) -> Any:
    """Give vLLM's tokenizer what transformers 5 has dropped from it, or now returns otherwise."""
    from vllm_hijack.checkpoint.tokenizer import as_in_transformers_4

    return original(as_in_transformers_4(tokenizer))
