"""GGUF's types of block. Each function takes `[rows, blocks, bytes]`, and is named for its type."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from vllm_hijack.checkpoint.quantised.codes import INT8
from vllm_hijack.ops.quantised import Form, Levels, Scaling, fields

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4 = Form(4, 128, tuple(128 + level for level in _NONLINEAR))


def _half(two: Tensor) -> Tensor:
    return two.contiguous().view(torch.float16)


def _levels(form: Form, codes: Tensor, *scaling: Any) -> Levels:
    own = Scaling(*scaling)
    span = 1 if own.steps is None else own.steps.shape[2]
    flat = own.map(lambda x: (x.view(torch.int8) if x.dtype == torch.uint8 else x).flatten(1))
    return Levels(form._replace(span=span), codes.flatten(1), flat, codes.shape[2] // span)


def _q4_0(blocks: Tensor) -> Levels:
    scale, codes = blocks.split([2, 16], 2)
    return _levels(Form(4, 8), fields(codes, 4, 16), _half(scale))


def _q4_1(blocks: Tensor) -> Levels:
    scale, least, codes = blocks.split([2, 2, 16], 2)
    return _levels(Form(4), fields(codes, 4, 16), _half(scale), None, -_half(least))


def _q5_0(blocks: Tensor) -> Levels:
    scale, high, low = blocks.split([2, 4, 16], 2)
    return _levels(Form(5, 16), fields(low, 4, 16) | fields(high, 1) << 4, _half(scale))


def _q5_1(blocks: Tensor) -> Levels:
    scale, least, high, low = blocks.split([2, 2, 4, 16], 2)
    codes = fields(low, 4, 16) | fields(high, 1) << 4
    return _levels(Form(5), codes, _half(scale), None, -_half(least))


def _q8_0(blocks: Tensor) -> Levels:
    scale, codes = blocks.split([2, 32], 2)
    return _levels(INT8, codes ^ 128, _half(scale))


def _q2_k(blocks: Tensor) -> Levels:
    both, codes, scale, least = blocks.split([16, 64, 2, 2], 2)
    return _levels(Form(2), fields(codes, 2, 32), _half(scale), both & 15, _half(least), both >> 4)


def _q3_k(blocks: Tensor) -> Levels:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 2)
    steps = (fields(low_steps, 4, 8) | fields(high_steps, 2, 4) << 4) - 32
    return _levels(Form(3, 4), fields(low, 2, 32) | fields(high, 1, 32) << 2, _half(scale), steps)


def _with_sixes(bits: int, head: Tensor, codes: Tensor) -> Levels:
    """Eight steps and eight zeros of 6 bits. The last four of each borrow the others' top bits."""
    scale, least, steps, zeros, rest = head.split([2, 2, 4, 4, 4], 2)
    steps = torch.cat([steps & 63, rest & 15 | steps >> 6 << 4], 2)
    zeros = torch.cat([zeros & 63, rest >> 4 | zeros >> 6 << 4], 2)
    return _levels(Form(bits), codes, _half(scale), steps, _half(least), zeros)


def _q4_k(blocks: Tensor) -> Levels:
    head, codes = blocks.split([16, 128], 2)
    return _with_sixes(4, head, fields(codes, 4, 32))


def _q5_k(blocks: Tensor) -> Levels:
    head, high, low = blocks.split([16, 32, 128], 2)
    return _with_sixes(5, head, fields(low, 4, 32) | fields(high, 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Levels:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 2)
    return _levels(Form(6, 32), fields(low, 4, 64) | fields(high, 2, 32) << 4, _half(scale), steps)


def _iq4_nl(blocks: Tensor) -> Levels:
    return _q4_0(blocks)._replace(form=_IQ4)


def _iq4_xs(blocks: Tensor) -> Levels:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], 2)
    steps = (fields(low, 4) | fields(high, 2) << 4) - 32
    return _levels(_IQ4, fields(codes, 4, 16), _half(scale), steps)


READERS: dict[str, Callable[[Tensor], Levels]] = {
    read.__name__[1:].upper(): read
    for read in (
        *(_q4_0, _q4_1, _q5_0, _q5_1, _q8_0),
        *(_q2_k, _q3_k, _q4_k, _q5_k, _q6_k, _iq4_nl, _iq4_xs),
    )
}
