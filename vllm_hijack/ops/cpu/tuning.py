"""Find by measurement what multiplies bfloat16 fastest, on a processor that has arithmetic for it.

The same instructions are quick on one maker's cores and slow on another's, and torch may have AMX.
"""

from __future__ import annotations

import math
import time
from functools import cache, partial
from typing import Callable, NamedTuple

import torch
from torch.nn.functional import linear

from vllm_hijack.core import settings
from vllm_hijack.core.log import logger
from vllm_hijack.ops.cpu import library
from vllm_hijack.ops.cpu.records import Linear, call, numbers, rows
from vllm_hijack.ops.linear import is_slow

TOKENS = (512, 128, 64, 32, 16, 8)
#: How much faster torch must be. Its products take a layer apart, which costs Python's time.
MARGIN = 1.25
_SHAPE, _ROUNDS = (2048, 1024), 4


class Tuning(NamedTuple):
    #: Whether the kernels use the processor's dot products of bfloat16 pairs.
    pairs: bool = False
    #: From so many tokens on, torch takes the product.
    hand_over: float = math.inf


def decide(seconds: Callable[[str, int], float], has_pairs: bool, has_torch: bool) -> Tuning:
    """`seconds` times "floats", "pairs" or "torch" on a number of tokens."""
    pairs = has_pairs and seconds("pairs", 64) < seconds("floats", 64)
    hand_over = math.inf
    for tokens in TOKENS if has_torch else ():
        if MARGIN * seconds("torch", tokens) > seconds("pairs" if pairs else "floats", tokens):
            break
        hand_over = tokens
    return Tuning(pairs, hand_over)


@cache
def tuned() -> Tuning:
    """Measured once in a process. With the variable set, nothing depends on a clock."""
    has_pairs = "pairs" in library.products()
    if asked := settings.number(settings.HAND_OVER, "tokens"):
        return Tuning(has_pairs, asked)
    has_torch = library.load().has_avx512_bf16() and not is_slow(torch.bfloat16)
    if not (has_pairs or has_torch):
        return Tuning()
    weight = torch.ones(_SHAPE, dtype=torch.bfloat16, device="cpu")
    found = decide(partial(_seconds, weight), has_pairs, has_torch)
    logger.info("Products in bfloat16 are fastest with pairs=%s, hand_over=%s tokens", *found)
    return found


def _seconds(weight: torch.Tensor, way: str, tokens: int) -> float:
    x, y = (weight.new_ones(tokens, size) for size in reversed(_SHAPE))
    layer = Linear(weight, rounds=way == "pairs").record(*_SHAPE)
    ours = partial(call, "linear", layer, rows(x, *x.shape), rows(y, *y.shape), numbers(tokens))
    run, best = partial(linear, x, weight) if way == "torch" else ours, math.inf
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - start)
    return best
