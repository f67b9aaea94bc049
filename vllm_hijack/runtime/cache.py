"""The size of the KV cache, and its memory."""

from __future__ import annotations

import gc
import math
import mmap
import weakref
from dataclasses import dataclass

import torch

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.settings import CACHE_SPACE

GIB = 1 << 30
# vLLM admits a request only while 1% of the blocks would stay free.
_ADMITTED = 0.99
# The most of the free memory that the cache takes, to fit one sequence of full length.
_LAST_RESORT = 0.9

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


@dataclass(frozen=True)
class Demand:
    """What an engine asks of its cache."""

    block_bytes: int
    block_size: int
    max_model_len: int
    #: Blocks for one sequence of full length.
    blocks_each: int
    #: How many such sequences can hold blocks at once.
    sequences: int
    #: Pipeline stages. vLLM cuts the cache into one part for each.
    parts: int = 1


def count_blocks(demand: Demand, free: int | None, share: float, space: int | None) -> int:
    """Blocks to allocate: `space` bytes if given, else as much of `share * free` as is of use."""

    def blocks_for(sequences: int) -> int:
        return math.ceil(demand.blocks_each * sequences / _ADMITTED) * demand.parts

    least = blocks_for(1)
    needed = (
        f"one sequence of max_model_len={demand.max_model_len} needs "
        f"{least * demand.block_bytes / GIB:.3g} GiB"
    )
    if space is not None:
        if free is not None and space > free:
            raise UnsupportedError(
                f"{CACHE_SPACE} asks for {space / GIB:.3g} GiB, but only {free / GIB:.3g} GiB is "
                "free. Lower it, or unset it to size the cache from free memory."
            )
        blocks = space // demand.block_bytes
        if blocks // demand.parts * demand.block_size < demand.max_model_len:
            raise UnsupportedError(
                f"{CACHE_SPACE} gives {space / GIB:.3g} GiB, but {needed}. Raise it, or lower "
                "max_model_len."
            )
        return blocks
    if free is None:
        raise UnsupportedError(
            f"This device can't say what memory is free. Set {CACHE_SPACE} to a size in GiB."
        )
    if least * demand.block_bytes > free * _LAST_RESORT:
        raise UnsupportedError(
            f"The KV cache does not fit: {needed}, and {free / GIB:.3g} GiB is free. Lower "
            "max_model_len, or free some memory."
        )
    return max(least, min(int(free * share) // demand.block_bytes, blocks_for(demand.sequences)))


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype, promised: bool) -> torch.Tensor:
    """Zeros that take memory only where they are written to, so a large cache starts at once.

    Memory that is `promised` is not counted as free when a later engine sizes its cache.
    """
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.zeros(shape, dtype=dtype)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if promised:
        _mappings.add(mapping)
    return torch.frombuffer(mapping, dtype=dtype).view(shape)


def promised_bytes() -> int:
    """Host memory that the caches of this process's living engines may yet claim."""
    gc.collect()
    return sum(len(mapping) for mapping in _mappings)
