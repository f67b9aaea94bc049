"""A gated MLP, or whole Llama-shaped decoder layers, as one native call.

Each is checked once, and is then good for as long as its tensors stay where they are.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from vllm_hijack.ops.cpu.records import (
    ABSENT,
    Attention,
    Linear,
    Mlp,
    Norm,
    Positions,
    Rotary,
    Step,
    call,
    numbers,
    require,
    rows,
)


class FeedForward:
    def __init__(self, mlp: Mlp) -> None:
        self.dtype, self._hidden = mlp.down.dtype, mlp.down.weight.shape[0]
        self._record = mlp.record(self._hidden)

    def run(self, x: Tensor) -> Tensor:
        shape = len(x), self._hidden
        y = x.new_empty(shape)
        call("mlp", self._record, rows(x, *shape), rows(y, *shape), numbers(shape[0]))
        return y


class Parts(NamedTuple):
    before_attention: Norm
    qkv: Linear
    rotary: Rotary
    attention: Attention
    out: Linear
    before_mlp: Norm
    mlp: Mlp
    query_norm: Norm = Norm()
    key_norm: Norm = Norm()
    after_attention: Norm = Norm()
    after_mlp: Norm = Norm()


class Layer:
    def __init__(self, parts: Parts, cache: Tensor) -> None:
        attention = parts.attention.record(cache)
        _, blocks, block_size, kv_heads, size = cache.shape
        hidden, heads = parts.qkv.weight.shape[-1], parts.attention.heads
        needed = parts.before_attention.weight, parts.before_mlp.weight
        require(all(weight is not None for weight in needed), "a norm before each half of a layer")
        self.dtype = parts.qkv.dtype
        self._sizes = hidden, blocks, block_size
        before = (
            parts.before_attention.record(hidden)
            + parts.query_norm.record(size)
            + parts.key_norm.record(size)
            + parts.after_attention.record(hidden)
            + parts.before_mlp.record(hidden)
            + parts.after_mlp.record(hidden)
            + parts.qkv.record((heads + 2 * kv_heads) * size, hidden)
            + parts.out.record(hidden, heads * size)
        )
        self._size, self._around = size, (before, parts.mlp.record(hidden) + attention)
        self.turned_by(parts.rotary)

    def turned_by(self, rotary: Rotary) -> Layer:
        """Take another table of angles, as where each step has its own."""
        self.record = rotary.record(self._size).join(self._around)
        #: What a step must fit.
        self.sizes = *self._sizes, rotary.table.shape[0]
        return self


class Stack:
    """Layers that wait to run, each on the result of the one before.

    `x` becomes the last one's output, and `residual` what the next norm adds to that. As with
    vLLM's CUDA kernels both are overwritten, except the `x` of a first layer, with no residual.
    """

    def __init__(
        self, step: Step, positions: Positions, x: Tensor, residual: Tensor | None
    ) -> None:
        self._step, self._positions, self.tokens = step, positions, step.tokens
        self.x = x.clone() if residual is None else x
        self.residual = x.new_empty(x.shape) if residual is None else residual
        own, total = (rows(each, step.tokens, x.shape[-1]) for each in (self.x, self.residual))
        self._tensors = own + (ABSENT if residual is None else total) + total
        self._layers: list[Layer] = []
        self.add = self._layers.append

    def run(self) -> None:
        step = b""
        for hidden, blocks, block_size, length in {layer.sizes for layer in self._layers}:
            require(hidden == self.x.shape[-1], "layers as wide as their input")
            step = self._step.record(blocks, block_size)
            step += self._positions.record(self.tokens, length)
        records = [layer.record for layer in self._layers]
        require(records, "a layer")
        call("layers", step, self._tensors, numbers(len(records)), *records)
