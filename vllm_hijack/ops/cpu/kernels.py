"""The native kernels, one operation each. Any input may be float32, bfloat16 or float16."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from vllm_hijack.ops.cpu import library
from vllm_hijack.ops.cpu.records import (
    ABSENT,
    ACTIVATIONS,
    TYPES,
    Attention,
    Linear,
    Norm,
    Positions,
    Rotary,
    Step,
    call,
    numbers,
    require,
    rows,
)

# From so many tokens on, arithmetic in bfloat16 makes up for torch's repacking of the weights.
_MANY = 64


def can_take(x: Tensor) -> bool:
    """Whether there are kernels, and they may work on `x`. Autograd can't see through them."""
    floats = x.is_cpu and x.dtype in TYPES
    return floats and not torch.is_grad_enabled() and bool(library.entry_points())


def multiplies_best(dtype: torch.dtype, tokens: int) -> bool:
    """False where torch's product of such weights has more arithmetic at its command."""
    return tokens < _MANY or dtype != torch.bfloat16 or not _torch_has_bfloat16()


@cache
def _torch_has_bfloat16() -> bool:
    return bool(library.load().has_bfloat16() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _matrix(x: Tensor) -> Tensor:
    x = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _shaped(y: Tensor, like: Tensor) -> Tensor:
    return y if like.dim() == 2 else y.view(*like.shape[:-1], y.shape[-1])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`F.linear`, with float32 sums. The result has `dtype`, or else that of `x`."""
    flat = _matrix(x)
    (tokens, inputs), outputs = flat.shape, weight.shape[0]
    y = flat.new_empty(tokens, outputs, dtype=dtype)
    layer = Linear(weight, bias).record(outputs, inputs)
    call("linear", layer, rows(flat, tokens, inputs), rows(y, tokens, outputs), numbers(tokens))
    return _shaped(y, x)


def rms_norm(norm: Norm, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    require(norm.weight is not None, "a norm's weight")
    flat = _matrix(x)
    shape, y = flat.shape, flat.new_empty(flat.shape)
    added, total = ABSENT * 2, flat
    if residual is not None:
        residual, total = _matrix(residual), torch.empty_like(y)
        added = rows(residual, *shape) + rows(total, *shape)
    source, result = rows(flat, *shape), rows(y, *shape)
    call("norm", norm.record(shape[1]), source, added, result, numbers(shape[0]))
    return _shaped(y, x), _shaped(total, x)


def gate(x: Tensor, activation: str) -> Tensor:
    """The activation of each row's first half, times its second half."""
    flat = _matrix(x)
    tokens, width = flat.shape[0], flat.shape[1] // 2
    y = flat.new_empty(tokens, width)
    sizes = numbers(ACTIVATIONS[activation], tokens, width)
    call("gate", rows(flat, tokens, 2 * width), rows(y, tokens, width), sizes)
    return _shaped(y, x)


def rotate_(x: Tensor, positions: Positions, rotary: Rotary, head_size: int) -> None:
    """As `ops.rotary.rotate_`, for `x` of `[tokens, heads * head_size]`."""
    require(x.dim() == 2 and head_size > 0, "a matrix of heads")
    tokens, heads = x.shape[0], x.shape[1] // head_size
    call(
        "rotate",
        rotary.record(head_size),
        rows(x, tokens, heads * head_size),
        positions.record(tokens, rotary.table.shape[0]),
        numbers(tokens, heads, head_size),
    )


def attend(
    attention: Attention, step: Step, cache: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Write the step's keys and values to the cache, and attend. Each has a row for each token."""
    layer = attention.record(cache)
    _, blocks, block_size, kv_heads, size = cache.shape
    query, key, value = _matrix(query), _matrix(key), _matrix(value)
    wide, narrow = (step.tokens, attention.heads * size), (step.tokens, kv_heads * size)
    output = query.new_empty(wide)
    tensors = rows(query, *wide) + rows(key, *narrow) + rows(value, *narrow) + rows(output, *wide)
    call("attention", layer, step.record(blocks, block_size), tensors)
    return output


def pick(logits: Tensor, temperatures: Sequence[float], chances: Sequence[float]) -> list[int]:
    """A token for each row: the likeliest at temperature 0, else the one at that quantile."""
    logits = _matrix(logits)
    count, width = logits.shape
    require(width > 0, "logits to choose from")
    require(len(temperatures) == len(chances) == count, "a temperature and a chance for each row")
    arrays = array("d", temperatures), array("d", chances), array("q", [0] * count)
    addresses = (values.buffer_info()[0] for values in arrays)
    call("pick", rows(logits, count, width), numbers(*addresses, count, width))
    return [int(token) for token in arrays[2]]
