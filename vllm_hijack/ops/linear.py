"""Matrix products for processors without 16-bit arithmetic."""

from __future__ import annotations

import torch

#: Weights widened at a time. A slice this size stays in the processor's cache.
_SLICE = 1 << 18


def widened_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """`F.linear` in float32, with the weights widened a slice at a time and never kept wide."""
    rows = x.reshape(-1, x.shape[-1]).float()
    output = rows.new_empty(weight.shape[0], rows.shape[0])
    step = max(_SLICE // weight.shape[1], 64)
    for part, into in zip(weight.split(step), output.split(step)):
        torch.mm(part.float(), rows.T, out=into)
    if bias is not None:
        output += bias[:, None]
    return x.new_empty(*x.shape[:-1], weight.shape[0]).copy_(output.T.unflatten(0, x.shape[:-1]))


def is_slow(dtype: torch.dtype) -> bool:
    """Whether torch would multiply this dtype in scalar code on this processor."""
    asks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype in asks and not getattr(torch.ops.mkldnn, asks[dtype], bool)()
