"""Methods for vLLM's `GroupCoordinator` that work on every `torch.distributed` backend."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed


def all_reduce(group: Any, input_: torch.Tensor) -> torch.Tensor:
    if group.world_size > 1:
        torch.distributed.all_reduce(input_, group=group.device_group)
    return input_


def all_gather(group: Any, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
    if group.world_size == 1:
        return input_
    parts = _buffers(group, input_)
    torch.distributed.all_gather(parts, input_.contiguous(), group=group.device_group)
    return torch.cat(parts, dim)


def gather(group: Any, input_: torch.Tensor, dst: int = 0, dim: int = -1) -> torch.Tensor | None:
    if group.world_size == 1:
        return input_
    parts = _buffers(group, input_) if group.rank_in_group == dst else None
    torch.distributed.gather(input_.contiguous(), parts, group.ranks[dst], group.device_group)
    return torch.cat(parts, dim) if parts else None


def _buffers(group: Any, like: torch.Tensor) -> list[torch.Tensor]:
    # gloo fills them from a thread of its own, which may not write to an inference tensor.
    with torch.inference_mode(False):
        return [like.new_empty(like.shape) for _ in range(group.world_size)]
