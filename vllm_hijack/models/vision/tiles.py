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


def _by_tile(forward: Any, *args: Any, **kwargs: Any) -> Any:
    hidden, *others = *args, *kwargs.values()
    # Anything more, such as a mask or rope, may be laid out for the whole batch.
    alone = args and all(own is None or isinstance(own, bool) for own in others)
    if not (alone and hidden.is_cpu and hidden.dim() == 3 and len(hidden) > 1):
        return forward(*args, **kwargs)

    def run(tile: Tensor) -> Any:
        with torch.inference_mode(), widening(tile.dtype, tile.device):
            return forward(tile, *args[1:], **kwargs)

    tiles = hidden.split(1)
    paired = len(tiles) // 2 * 2  # one that is left over gets all of the threads
    results = [*side_by_side(run, tiles[:paired]), *map(run, tiles[paired:])]
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(None if own[0] is None else torch.cat(own) for own in zip(*results))
