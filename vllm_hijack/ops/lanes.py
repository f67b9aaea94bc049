"""Run independent pieces of work side by side, each on a share of torch's threads.

Threads that split every operation wait for each other after it, and for Python between two.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Callable, TypeVar

import torch

Piece = TypeVar("Piece")
Result = TypeVar("Result")
#: More would mostly wait for the interpreter's lock.
MOST = 4


def side_by_side(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """`work` runs on other threads, and so must enter whatever mode of torch's it needs."""
    threads = torch.get_num_threads()
    lanes = max(n for n in range(1, MOST + 1) if threads % n == 0)
    if lanes == 1 or len(pieces) < lanes:
        return list(map(work, pieces))
    return list(_pool(lanes, threads, os.getpid()).map(work, pieces))


@cache
def _pool(lanes: int, threads: int, process: int) -> ThreadPoolExecutor:
    pool, all_there = ThreadPoolExecutor(lanes, "lane"), threading.Barrier(lanes)

    def take_share(_: int) -> None:
        all_there.wait()
        torch.get_num_threads()  # a thread's first call of torch's would undo the next line
        torch.set_num_threads(threads // lanes)

    list(pool.map(take_share, range(lanes)))
    torch.set_num_threads(threads)  # the count is a thread's own, and the default for new ones
    return pool
