"""The native kernels, one operation each. Any input may be float32, bfloat16 or float16."""

from __future__ import annotations

from array import array

import torch
from torch import Tensor

from vllm_hijack.ops.cpu import library, tuning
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
    packed,
    require,
    rows,
)
from vllm_hijack.ops.quantised import Packed, Quantised


def can_take(x: Tensor) -> bool:
    """Whether there are kernels, and they may work on `x`. Autograd can't see through them."""
    floats = x.is_cpu and x.dtype in TYPES
    return floats and not torch.is_grad_enabled() and bool(library.entry_points())


def multiplies_best(weight: torch.dtype | None, tokens: int) -> bool:
    """False where torch is faster for weights of this dtype. Quantised ones have none."""
    return weight != torch.bfloat16 or tokens < tuning.tuned().hand_over


def may_round(weight: Tensor | Quantised, dtype: torch.dtype) -> bool:
    """Whether a model in this dtype has the weights' inputs rounded, for a faster product."""
    if isinstance(weight, Quantised):
        return dtype != torch.float32
    return weight.dtype == dtype == torch.bfloat16 and tuning.tuned().pairs


def _matrix(x: Tensor) -> Tensor:
    x = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _shaped(y: Tensor, like: Tensor) -> Tensor:
    return y if like.dim() == 2 else y.view(*like.shape[:-1], y.shape[-1])


def linear(
    x: Tensor,
    weight: Tensor | Quantised,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear`, with float32 sums. The result has `dtype`, or else that of `x`."""
    flat = _matrix(x)
    (tokens, inputs), outputs = flat.shape, weight.shape[0]
    y = flat.new_empty(tokens, outputs, dtype=dtype)
    layer = Linear(weight, bias, may_round(weight, x.dtype)).record(outputs, inputs)
    call("linear", layer, rows(flat, tokens, inputs), rows(y, tokens, outputs), numbers(tokens))
    return _shaped(y, x)


def embed(ids: Tensor, table: Packed, dtype: torch.dtype) -> Tensor:
    """`F.embedding`, for a quantised table whose inputs are in their own order."""
    own = array("q", ids.flatten().tolist())
    require(table.order is None, "a table in its own order")
    if own and not 0 <= min(own) <= max(own) < table.rows:
        raise IndexError(f"Tokens {min(own), max(own)} are outside a table of {table.rows}.")
    y = ids.new_empty(len(own), table.inputs, dtype=dtype)
    call("embed", packed(table), rows(y, *y.shape), numbers(own.buffer_info()[0], *y.shape))
    return y.view(*ids.shape, table.inputs)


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
