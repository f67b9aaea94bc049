"""A gated MLP, or a whole Llama-shaped decoder layer, as one native call.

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
        self.dtype, self._hidden = mlp.down.weight.dtype, mlp.down.weight.shape[0]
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
        _, self._blocks, self._block_size, kv_heads, size = cache.shape
        hidden, heads = parts.qkv.weight.shape[-1], parts.attention.heads
        needed = parts.before_attention.weight, parts.before_mlp.weight
        require(all(weight is not None for weight in needed), "a norm before each half of a layer")
        self.dtype = parts.qkv.weight.dtype
        self._hidden, self._positions = hidden, parts.rotary.table.shape[0]
        self._record = (
            parts.before_attention.record(hidden)
            + parts.query_norm.record(size)
            + parts.key_norm.record(size)
            + parts.after_attention.record(hidden)
            + parts.before_mlp.record(hidden)
            + parts.after_mlp.record(hidden)
            + parts.qkv.record((heads + 2 * kv_heads) * size, hidden)
            + parts.out.record(hidden, heads * size)
            + parts.rotary.record(size)
            + parts.mlp.record(hidden)
            + attention
        )

    def run(
        self, step: Step, positions: Positions, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The layer's output, and the residual that the next norm adds to it.

        As with vLLM's CUDA kernels, `x` and `residual` are overwritten. The first layer, which has
        no residual, leaves its `x` alone.
        """
        shape = step.tokens, self._hidden
        if residual is None:
            x, residual = x.contiguous().clone(), x.new_empty(shape)
            residuals = ABSENT + rows(residual, *shape)
        else:
            residuals = rows(residual, *shape) * 2
        call(
            "layer",
            self._record,
            step.record(self._blocks, self._block_size),
            positions.record(step.tokens, self._positions),
            rows(x, *shape),
            residuals,
        )
        return x, residual
