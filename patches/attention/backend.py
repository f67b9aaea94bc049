"""Paged attention for any torch device."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch


@patch(
    "attention.backend",
    "vllm.attention.selector.get_attn_backend",
    expect=("(num_heads, head_size, ...)", "(head_size, ...)"),
    needs=Capability.PORTABLE_RUNTIME,
    required=True,
)
def backend(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> type:
    """Use paged attention on PyTorch ops. Each of vLLM's backends needs a compiled extension."""
    from vllm_hijack.runtime.attention import PortableBackend

    return PortableBackend
