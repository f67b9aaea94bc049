"""Mixtures of experts on PyTorch ops."""

from __future__ import annotations

import torch
from torch.nn.functional import linear, silu


def route(logits: torch.Tensor, count: int, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `count` likeliest experts: their float32 weights, and their numbers."""
    weights, chosen = logits.float().softmax(-1).topk(count)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    return weights, chosen.int()


def mix(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    chosen: torch.Tensor,
) -> torch.Tensor:
    """The weighted sum of each token's SwiGLU experts. An expert runs once, on its own tokens.

    Args:
        x: `[tokens, hidden]`.
        gate_up: `[experts, 2 * inner, hidden]`.
        down: `[experts, hidden, inner]`.
        weights, chosen: `[tokens, count]`.
    """
    experts, order = chosen.flatten().sort()
    sizes = torch.bincount(experts).tolist()
    tokens = (order // chosen.shape[1]).split(sizes)
    shares = weights.flatten()[order, None].float().split(sizes)
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert, (rows, share) in enumerate(zip(tokens, shares)):
        if len(rows):
            gate, up = linear(x[rows], gate_up[expert]).chunk(2, -1)
            output.index_add_(0, rows, linear(silu(gate) * up, down[expert]) * share)
    return output.to(x.dtype)
