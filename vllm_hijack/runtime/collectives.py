"""Methods for vLLM's `GroupCoordinator` that work on every `torch.distributed` backend."""

from __future__ import annotations

from typing import Any


def all_reduce(original: Any, self: Any, input_: Any) -> Any:
    import torch

    if self.world_size > 1:
        torch.distributed.all_reduce(input_, group=self.device_group)
    return input_


def all_gather(original: Any, self: Any, input_: Any, dim: int = -1) -> Any:
    import torch

    if self.world_size == 1:
        return input_
    parts = _buffers(self, input_)
    torch.distributed.all_gather(parts, input_.contiguous(), group=self.device_group)
    return torch.cat(parts, dim)


def gather(original: Any, self: Any, input_: Any, dst: int = 0, dim: int = -1) -> Any:
    import torch

    if self.world_size == 1:
        return input_
    parts = _buffers(self, input_) if self.rank_in_group == dst else None
    torch.distributed.gather(input_.contiguous(), parts, self.ranks[dst], self.device_group)
    return torch.cat(parts, dim) if parts else None


def _buffers(group: Any, like: Any) -> list[Any]:
    import torch

    # gloo fills them from a thread of its own, which may not write to an inference tensor.
    with torch.inference_mode(False):
        return [like.new_empty(like.shape) for _ in range(group.world_size)]
