"""Attention with no cache and no causal mask, as vision towers use it."""

from __future__ import annotations

import torch
from torch.nn.functional import scaled_dot_product_attention


def attend_within(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None = None,
    lengths: list[int] | None = None,
) -> torch.Tensor:
    """Tensors are `[batch, tokens, heads, size]`. With `lengths`, each run sees only itself."""
    runs = [x.transpose(1, 2).split(lengths or x.shape[1], 2) for x in (query, key, value)]
    mixed = [scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in zip(*runs)]
    return torch.cat(mixed, 2).transpose(1, 2).contiguous()
