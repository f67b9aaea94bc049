"""Rotary position embedding over query and key in one pass."""

from __future__ import annotations

import torch


def rotate_(
    heads: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, neox_style: bool
) -> None:
    """Rotate `heads` in place.

    Args:
        heads: `[tokens, heads, head_size]`, with any strides.
        positions: `[tokens]`.
        cos_sin: `[max_position, rotary_dim]`, cosines then sines. The part of each head past
            `rotary_dim` is left alone.
        neox_style: Pair element `i` with `i + rotary_dim / 2`, not with its neighbour.
    """
    width = cos_sin.shape[-1]
    table = cos_sin.index_select(0, positions)
    if table.dtype != heads.dtype:
        table = table.to(heads.dtype)
    if width != heads.shape[-1]:
        heads = heads[..., :width]
    # For a few tokens the cost is the number of torch calls, so each line is one call.
    cos, sin = table.view(-1, 2, 1, width // 2).unbind(1)
    if neox_style:
        first, second = heads.chunk(2, -1)
    else:
        first, second = heads.unflatten(-1, (width // 2, 2)).unbind(-1)
    carried = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(carried, second, cos, out=second)
