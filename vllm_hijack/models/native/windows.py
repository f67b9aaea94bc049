"""A sliding window for one attention layer, over a cache that keeps every block."""

from __future__ import annotations

from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.runtime.attention import PortableAttention


def set_window(attention: Any, window: int | None) -> None:
    """Make vLLM's `Attention` see `window` tokens in prefill and in decode, or refuse."""
    impl = attention.impl
    if window is None:
        return
    if isinstance(impl, PortableAttention):
        impl.sliding_window = window
    # By name, since that module can be imported only in a build that has its kernels.
    elif type(impl).__module__ == "vllm.attention.backends.flash_attn":
        from vllm_hijack.models.native.flash import WindowedFlashAttention

        attention.impl = WindowedFlashAttention(impl, window)
    else:
        # xformers and the rest take a window, but in decode they rely on old blocks being dropped.
        raise UnsupportedError(
            f"This model has layers with a sliding window of {window} tokens, and vLLM's "
            f"{type(impl).__name__} can't decode with a window per layer. Set "
            f"max_model_len={window}, or let vLLM choose FlashAttention: that needs an NVIDIA GPU "
            "from Ampere on, a 16-bit dtype, kv_cache_dtype='auto', a block_size that 16 divides, "
            "and no other VLLM_ATTENTION_BACKEND."
        )
