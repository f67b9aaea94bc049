"""Methods for vLLM's small layers. Each takes the `stock` one, which runs what a kernel can't."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from vllm_hijack.compat.layers import is_plain_norm
from vllm_hijack.ops.cpu import kernels
from vllm_hijack.ops.cpu.records import LARGEST_HEAD, Norm, Positions, Rotary, is_dense

Method = Callable[..., Any]


def _multiplies(x: Tensor, weight: Tensor) -> bool:
    fit = kernels.can_take(x) and is_dense(weight)
    return fit and kernels.multiplies_best(weight.dtype, x.shape[:-1].numel())


def linear(stock: Method, widened: bool = False) -> Method:
    dtype = torch.float32 if widened else None

    def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        if _multiplies(x, weight):
            return kernels.linear(x, weight, bias, dtype)
        return stock(self, layer, x, bias)

    return apply


def _normalise(norm: Norm, x: Tensor, residual: Tensor | None) -> Any:
    both = kernels.rms_norm(norm, x, residual)
    return both[0] if residual is None else both


def rms_norm(stock: Method) -> Method:
    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        if is_plain_norm(self) and kernels.can_take(x):
            return _normalise(Norm(self.weight, self.variance_epsilon), x, residual)
        return stock(self, x, residual)

    return forward


def gemma_norm(stock: Method) -> Method:
    def forward(weight: Tensor, variance_epsilon: float, x: Tensor, residual: Any) -> Any:
        if kernels.can_take(x):
            return _normalise(Norm(weight, variance_epsilon, offset=1), x, residual)
        return stock(weight, variance_epsilon, x, residual)

    return forward


def activation_of(gate: Any) -> str | None:
    """The kernels' name for `SiluAndMul` or `GeluAndMul`. They have no exact GELU."""
    return {None: "silu", "tanh": "gelu_tanh"}.get(vars(gate).get("approximate"))


def gate(stock: Method) -> Method:
    def forward(self: Any, x: Tensor) -> Tensor:
        activation = activation_of(self)
        return kernels.gate(x, activation) if activation and kernels.can_take(x) else stock(self, x)

    return forward


def rotate_(embedding: Any, positions: Tensor, *matrices: Tensor) -> bool:
    """Rotate each in place by a plain `RotaryEmbedding`. Returns False if no kernel can."""
    table, size = embedding.cos_sin_cache, embedding.head_size
    fit = all(x.dim() == 2 and is_dense(x) and kernels.can_take(x) for x in (table, *matrices))
    if not fit or size > LARGEST_HEAD:
        return False
    checked = Positions(positions)
    for x in matrices:
        kernels.rotate_(x, checked, Rotary(table, embedding.is_neox_style), size)
    return True


def rotary(stock: Method) -> Method:
    def forward(self: Any, positions: Any, query: Any, key: Any, offsets: Any = None) -> Any:
        # In place, as vLLM's CUDA kernel is.
        if rotate_(self, positions if offsets is None else positions + offsets, query, key):
            return query, key
        return stock(self, positions, query, key, offsets)

    return forward
