"""Tensors and settings, checked and packed as the records in `src/` declare them.

Native code trusts a record, so every shape, dtype and index is checked here. A record holds
addresses and no references: its tensors must outlive its use.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vllm_hijack.ops.cpu import library
from vllm_hijack.ops.quantised import Packed, Quantised

#: By dtype: its number in `vector.h`, and its size.
TYPES = {torch.float32: (0, 4), torch.bfloat16: (1, 2), torch.float16: (2, 2)}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}
LARGEST_HEAD = 256

_ROWS = struct.Struct("3q").pack
ABSENT = _ROWS(0, 0, 0)


def numbers(*values: int) -> bytes:
    return array("q", values).tobytes()


def call(kernel: str, *records: bytes) -> None:
    if library.entry_points()[kernel](b"".join(records), torch.get_num_threads()):
        raise MemoryError(f"The {kernel} kernel found no memory for its scratch space.")


def is_dense(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor's rows where they are."""
    in_a_row = tensor.dim() > 0 and (tensor.stride(-1) == 1 or tensor.shape[-1] <= 1)
    return tensor.is_cpu and tensor.dtype in TYPES and in_a_row


def rows(tensor: Tensor | None, *shape: int) -> bytes:
    """A matrix or a vector of exactly this shape, or an absent one."""
    if tensor is None:
        return ABSENT
    if tensor.shape != shape or not is_dense(tensor):
        raise ValueError(
            f"A kernel needs dense rows of floats on the CPU, of shape {shape}. It got "
            f"{tensor.dtype} on {tensor.device}, of shape {tuple(tensor.shape)} and strides "
            f"{tensor.stride()}."
        )
    kind, size = TYPES[tensor.dtype]
    return _ROWS(tensor.data_ptr(), tensor.stride(0) * size, kind)


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"A kernel needs {what}.")


def packed(part: Packed) -> bytes:
    """`quantised.pack` makes every `Packed`, so its tensors fit its form."""
    form, kinds = part.form, {**TYPES, torch.int8: (3, 1)}
    require(part.low.is_cpu, "quantised weights on the CPU")

    def address(tensor: Tensor | None) -> int:
        return 0 if tensor is None else tensor.data_ptr()

    scales = [
        (0, 0) if own is None else (own.data_ptr(), kinds[own.dtype][0]) for own in part.scaling
    ]
    places = address(part.low), address(part.high), *chain(*scales), address(part.order)
    ceiling = 0 if form.fp8 else max(form.table, default=2**form.bits - 1)
    sizes = part.rows, part.depth, form.bits, form.zero, part.group, form.span
    return numbers(*places, *sizes, ceiling, bool(form.table)) + bytes(form.table or 16)


_PARTS: WeakKeyDictionary[Quantised, array[int]] = WeakKeyDictionary()


class Linear(NamedTuple):
    weight: Tensor | Quantised
    bias: Tensor | None = None
    #: Whether inputs may be rounded: to bfloat16 for such weights, and to bytes for quantised ones.
    rounds: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        """That of weights which are not quantised."""
        return getattr(self.weight, "dtype", None)

    def record(self, outputs: int, inputs: int) -> bytes:
        require(inputs > 0, "at least one input")
        weight, rest = self.weight, rows(self.bias, outputs) + numbers(outputs, inputs)
        if not isinstance(weight, Quantised):
            dense = rows(weight, outputs, inputs)
            paired = self.rounds and weight.dtype == torch.bfloat16 and inputs % 2 == 0
            way = library.products()["pairs" if paired else "floats"]
            return numbers(way) + dense + rest + numbers(0, 0, inputs)
        require(weight.shape == (outputs, inputs), f"weights of shape {outputs, inputs}")
        if weight not in _PARTS:
            _PARTS[weight] = array("q", b"".join(map(packed, weight.parts)))
        whole = self.rounds and not any(part.form.fp8 for part in weight.parts)
        way = library.products()["bytes" if whole else "levels"]
        parts = _PARTS[weight].buffer_info()[0], len(weight.parts)
        return numbers(way) + ABSENT + rest + numbers(*parts, max(p.depth for p in weight.parts))


class Norm(NamedTuple):
    """An RMS norm that scales by `offset + weight`. With no weight, it is left out."""

    weight: Tensor | None = None
    epsilon: float = 0.0
    offset: float = 0.0

    def record(self, width: int) -> bytes:
        return rows(self.weight, width) + struct.pack("q2d", width, self.epsilon, self.offset)


class Rotary(NamedTuple):
    #: `[positions, width]`, cosines and then sines.
    table: Tensor
    neox: bool

    def record(self, head_size: int) -> bytes:
        length, width = self.table.shape
        require(width % 2 == 0, "a rotary table of even width")
        require(width <= head_size <= LARGEST_HEAD, f"rotary width <= head size <= {LARGEST_HEAD}")
        return rows(self.table, length, width) + numbers(width, self.neox)


class Positions:
    """A copy of a step's positions, so that their range is found once for all layers."""

    def __init__(self, positions: Tensor) -> None:
        values = positions.flatten().tolist()
        self._values = array("q", values)
        self._range = min(values, default=0), max(values, default=0)

    def record(self, tokens: int, table_length: int) -> bytes:
        require(len(self._values) == tokens, "one position for each token")
        if not 0 <= self._range[0] <= self._range[1] < table_length:
            raise IndexError(f"Positions {self._range} are outside a table of {table_length}.")
        return numbers(self._values.buffer_info()[0])


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear
    activation: str

    def record(self, hidden: int) -> bytes:
        inner = self.down.weight.shape[-1]
        both = self.gate_up.record(2 * inner, hidden) + self.down.record(hidden, inner)
        return both + numbers(ACTIVATIONS[self.activation])


class Attention(NamedTuple):
    """The arguments mean what they do in `ops.attention.attend`."""

    heads: int
    scale: float
    window: int | None = None
    alibi_slopes: Tensor | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None

    def record(self, cache: Tensor) -> bytes:
        """`cache` is `[2, blocks, block_size, kv_heads, head_size]`."""
        shaped = cache.dim() == 5 and cache.shape[0] == 2 and cache.is_contiguous()
        require(shaped and is_dense(cache), "a contiguous cache of floats, keys and then values")
        _, blocks, block_size, kv_heads, size = cache.shape
        require(0 < size <= LARGEST_HEAD, f"a head size from 1 to {LARGEST_HEAD}")
        require(0 < kv_heads <= self.heads and self.heads % kv_heads == 0, "whole groups of heads")
        require((self.window or 0) >= 0, "a window that is not negative")
        kind, item = TYPES[cache.dtype]
        keys, slot = cache.data_ptr(), kv_heads * size * item
        window = min(self.window or 0, 2**31 - 1)
        return (
            _ROWS(keys, slot, kind)
            + _ROWS(keys + blocks * block_size * slot, slot, kind)
            + rows(self.alibi_slopes, self.heads)
            + rows(self.sinks, self.heads)
            + struct.pack(
                "4q2d", self.heads, kv_heads, size, window, self.scale, self.soft_cap or 0
            )
        )


class Step:
    """Which tokens a step holds, and where their sequences lie in the cache."""

    def __init__(
        self,
        query_lens: Sequence[int],
        seq_lens: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        block_size: int,
    ) -> None:
        require(len(query_lens) == len(seq_lens) == len(block_tables), "a table for each sequence")
        require(block_size > 0, "blocks that hold a token")
        sequences, slots, first_block = array("q"), array("q"), 0
        for queries, length, table in zip(query_lens, seq_lens, block_tables):
            fits = 0 <= queries <= length <= min(len(table) * block_size, 2**31 - 1)
            require(fits, "queries within their sequence, and blocks for all of that")
            sequences.extend((len(slots), queries, length, first_block))
            own = range(length - queries, length)
            slots.extend([table[i // block_size] * block_size + i % block_size for i in own])
            first_block += len(table)
        blocks = list(chain.from_iterable(block_tables))
        self.tokens, self._block_size = len(slots), block_size
        self._range = min(blocks, default=0), max(blocks, default=-1)
        self._arrays = sequences, array("q", blocks), slots
        addresses = (values.buffer_info()[0] for values in self._arrays)
        self._record = numbers(*addresses, len(seq_lens), self.tokens, block_size)

    def record(self, blocks: int, block_size: int) -> bytes:
        require(block_size == self._block_size, "a cache with the step's block size")
        if self._range[0] < 0 or self._range[1] >= blocks:
            raise IndexError(f"Blocks {self._range} are outside a cache of {blocks}.")
        return self._record
