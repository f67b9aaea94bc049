"""Launch a kernel where its tensors are, in tiles that suit the device."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    #: The most bytes of shared memory that a block may have.
    shared: int
    cores: int
    #: Multiply in float32. A V100 needs that: Triton aborts on some products for its tensor cores.
    widens: bool = False
    #: Elements in a tile of a kernel that only reads and writes rows.
    tile: int = 1024


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card(256 << 10, 4, tile=16 << 10)  # the interpreter's time goes by the tile
    own = torch.cuda.get_device_properties(device)
    shared = getattr(own, "shared_memory_per_block_optin", 64 << 10)  # not on every torch
    return Card(shared, own.multi_processor_count, (own.major, own.minor) < (7, 5))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument is a tensor. If it is the host's, Triton's interpreter runs the kernel."""
    if 0 in grid:
        return
    if args[0].is_cpu:
        from vllm_hijack.ops.triton import interpreter

        interpreter.run(kernel, grid, args, constants)
    else:
        kernel[grid](*args, **constants)


def rows_of(x: torch.Tensor, width: int) -> torch.Tensor:
    """As `[rows, width]` with each row dense, which is a view if it can be."""
    rows = x.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()
