"""On the host, run a tower's layers on one tile of an image at a time, side by side.

A tile's activations stay in the processor's cache, and no thread waits for another.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vllm_hijack.ops.lanes import side_by_side
from vllm_hijack.ops.widened import widening


def layers_in(tower: nn.Module) -> list[nn.Module]:
    stacks = (own for own in tower.modules() if isinstance(own, nn.ModuleList))
    return [own for stack in stacks for own in stack if isinstance(own, GradientCheckpointingLayer)]


def split(tower: nn.Module) -> None:
    for layer in layers_in(tower):
        layer.forward = partial(_by_tile, layer.forward)


def _is_separable(value: Any, hidden: Tensor) -> bool:
    """A switch, or a mask for each tile. Rope and the like may be laid out for the whole batch."""
    count, tokens, _ = hidden.shape
    is_mask = isinstance(value, Tensor) and value.shape == (count, 1, tokens, tokens)
    return is_mask or value is None or isinstance(value, bool)


def _by_tile(forward: Any, *args: Any, **kwargs: Any) -> Any:
    hidden, *others = *args, *kwargs.values()
    tiled = args and hidden.is_cpu and hidden.dim() == 3 and len(hidden) > 1
    if not (tiled and all(_is_separable(own, hidden) for own in others)):
        return forward(*args, **kwargs)

    def run(tile: int) -> Any:
        def share(value: Any) -> Any:
            return value[tile : tile + 1] if isinstance(value, Tensor) else value

        with torch.inference_mode(), widening(hidden.dtype, hidden.device):
            return forward(*map(share, args), **{key: share(own) for key, own in kwargs.items()})

    tiles = range(len(hidden))
    paired = len(tiles) // 2 * 2  # one that is left over gets all of the threads
    results = [*side_by_side(run, tiles[:paired]), *map(run, tiles[paired:])]
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(None if own[0] is None else torch.cat(own) for own in zip(*results))
