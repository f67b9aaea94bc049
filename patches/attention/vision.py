"""Attention in vision towers."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around

_FMHA = "xformers.ops.fmha.memory_efficient_attention"


@around(
    "attention.vision",
    (_FMHA, f"{_FMHA}_forward"),
    how="decorate",
    needs=Capability.PORTABLE_RUNTIME,
)
def vision(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """Run vision towers on PyTorch's attention. They call xformers, whose kernels are CUDA's."""
    from xformers.ops.fmha.attn_bias import BlockDiagonalMask

    from vllm_hijack.ops.encoder_attention import attend_within

    if query.dim() == 4 and not (p or options):
        if attn_bias is None:
            return attend_within(query, key, value, scale)
        if type(attn_bias) is BlockDiagonalMask and attn_bias.k_seqinfo is attn_bias.q_seqinfo:
            lengths = [end - start for start, end in attn_bias.q_seqinfo.intervals()]
            return attend_within(query, key, value, scale, lengths)
    return original(query, key, value, attn_bias, p, scale, **options)
