"""Empty the prefix cache, whose keys and values were computed with weights that have changed."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.log import logger

# A model doesn't know its engine, but it has the same CacheConfig as that engine's schedulers.
_SCHEDULERS: weakref.WeakSet[Any] = weakref.WeakSet()
#: The scheduler asks this before it admits any request.
_GATE = "_passed_delay"


def note_scheduler(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if getattr(self.block_manager, "enable_caching", False):
        _SCHEDULERS.add(self)


def outdate(cache_config: Any) -> None:
    """Have the engine empty its prefix cache before it admits another request.

    It happens once for a whole sync, on the scheduler's thread, and costs other steps nothing.
    """
    for scheduler in _schedulers_of(cache_config):
        setattr(scheduler, _GATE, partial(_once_empty, weakref.proxy(scheduler)))


def reset(engine: Any, reset_running_requests: bool) -> bool:
    if any(own.block_manager.block_tables for own in _schedulers_of(engine.cache_config)):
        if reset_running_requests:
            raise UnsupportedError(
                "This vLLM can't restart running requests for reset_running_requests=True. Let "
                "them finish, or abort them first."
            )
        logger.warning("The prefix cache was not reset, because requests are still running.")
        return False
    outdate(engine.cache_config)
    return True


def _schedulers_of(cache_config: Any) -> list[Any]:
    return [own for own in _SCHEDULERS if own.cache_config is cache_config]


def _once_empty(scheduler: Any, now: float) -> bool:
    manager = scheduler.block_manager
    if manager.block_tables:  # a new request would share the blocks of those that still run
        return False
    delattr(scheduler, _GATE)
    # The emptied blocks are the next to be used, since an untouched one may take no memory.
    if hasattr(manager, "block_allocator"):
        for allocator in manager.block_allocator._allocators.values():
            _empty(allocator)
    else:
        _empty_v1(manager.gpu_allocator)
    return getattr(scheduler, _GATE)(now)


def _empty(allocator: Any) -> None:
    for block_id in list(allocator.evictor.free_table):
        allocator.evictor.remove(block_id)
        allocator._hashless_allocator._free_block_indices.appendleft(block_id)
    allocator._cached_blocks.clear()


def _empty_v1(allocator: Any) -> None:
    allocator.evictor.free_table.clear()
    allocator.current_num_blocks = 0
