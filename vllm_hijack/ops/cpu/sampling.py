"""The native sampler. Each draw reads only its own row and settings."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hijack.ops.cpu.records import call, numbers, require, rows

#: The likeliest tokens are kept in order as they are found, which is slow for more.
MOST_LOGPROBS = 256
_MODULUS, _MULTIPLIER = 2**31 - 1, 1132489760
_DRAW, _ENTRY = struct.Struct("4q7d4q"), struct.Struct("2qd")
_NONE = array("q")

#: A token, its rank and its log-probability.
Entry = tuple[int, int, float]


class Draw(NamedTuple):
    """The settings mean what they do in vLLM. A temperature of 0 is greedy."""

    row: int
    top_k: int = -1
    logprobs: int | None = None
    #: From `seeds`. Without one, the token is that at the quantile `chance`.
    seed: int = 0
    chance: float = 0.0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    #: The tokens that the penalties count.
    prompt: array[int] = _NONE
    output: array[int] = _NONE

    def record(self, count: int, width: int) -> bytes:
        listed = -1 if self.logprobs is None else self.logprobs
        require(0 <= self.row < count, "a row of the logits")
        require(listed <= min(width, MOST_LOGPROBS), "fewer log-probabilities")
        require(0 < self.top_p <= 1 and self.min_p <= 1, "a top_p and a min_p that keep a token")
        require(self.prompt.itemsize == self.output.itemsize == 8, "tokens of 64 bits")
        tokens = *self.prompt.buffer_info(), *self.output.buffer_info()
        return _DRAW.pack(self.row, min(self.top_k, width), listed, *self[3:-2], *tokens)


def pick(logits: Tensor, draws: Sequence[Draw]) -> list[list[Entry]] | None:
    """For each draw, its token and then the likeliest ones.

    It is None if a row has no distribution, because it has a NaN or no finite maximum.
    """
    count, width = logits.shape
    require(width > 0, "logits to choose from")
    records = [draw.record(count, width) for draw in draws]
    each = 1 + max([0, *(draw.logprobs or 0 for draw in draws)])
    results = array("b", bytes(len(draws) * each * _ENTRY.size))
    sizes = numbers(results.buffer_info()[0], each, width, len(draws))
    call("pick", rows(logits, count, width), sizes, *records)
    entries = list(_ENTRY.iter_unpack(results))
    if any(token < 0 for token, _, _ in entries[::each]):
        return None
    return [entries[i * each :][: 1 + (draw.logprobs or 0)] for i, draw in enumerate(draws)]


def seeds(generator: torch.Generator, count: int, width: int) -> list[int]:
    """What stands for each row of `torch.empty(count, width).exponential_(generator)`."""
    drawn = torch.empty((), dtype=torch.int32).random_(-(2**31), 2**31, generator=generator)
    first = (int(drawn) + 2**31) % _MODULUS or 1
    return [first * pow(_MULTIPLIER, row * width, _MODULUS) % _MODULUS for row in range(count)]


@cache
def follows_torch() -> bool:
    """Whether this torch makes its noise as `seeds` assumes. Builds without MKL do not."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    noise = torch.empty(4, 999, dtype=torch.float32).exponential_(generator=theirs)
    draws = [Draw(0, seed=seed, temperature=1) for seed in seeds(ours, *noise.shape)]
    tokens = [entries[0][0] for entries in pick(torch.zeros_like(noise), draws) or ()]
    return tokens == noise.argmin(1).tolist() and ours.get_state().equal(theirs.get_state())
