"""vLLM's layers on quantised weights: by the native kernels, the Triton ones, or PyTorch ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_hijack.core.capability import Capability
from vllm_hijack.layer import active_profile
from vllm_hijack.ops import moe, quantised
from vllm_hijack.ops.cpu import kernels
from vllm_hijack.ops.quantised import Quantised
from vllm_hijack.runtime import experts

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

#: The attribute of a parameter that holds its matrix, or else each expert's.
KEY = "hijack_matrices"


def matrices_of(parameter: Tensor | None) -> Sequence[Quantised]:
    """There are none unless the parameter is quantised. Its own values are then NaNs."""
    return getattr(parameter, KEY, ())


def bytes_of(parameter: Tensor) -> int:
    return sum(own.nbytes for own in matrices_of(parameter)) or parameter.nbytes


def is_native(x: Tensor) -> bool:
    return active_profile().supports(Capability.CPU_KERNELS) and kernels.can_take(x)


def multiply(
    x: Tensor, weight: Quantised, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if is_native(x):
        return kernels.linear(x, weight, bias, dtype)
    if active_profile().supports(Capability.TRITON_KERNELS):
        from vllm_hijack.ops.triton.quantised import multiply as on_triton

        return on_triton(x, weight, bias)
    return quantised.multiply(x, weight, bias).to(dtype or x.dtype)


class Method(QuantizeMethodBase):
    """A layer is given one of these once its weights have loaded."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The layer's first method makes its parameters.")


class LinearMethod(Method):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, matrices_of(layer.weight)[0], bias)


class EmbeddingMethod(Method):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, matrices_of(layer.weight)[0], bias, torch.float32)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        [table], dtype = matrices_of(layer.weight)[0].parts, layer.weight.dtype
        if table.order is None and is_native(layer.weight):
            return kernels.embed(input_, table, dtype)
        return table.floats(input_.flatten().long()).to(dtype).view(*input_.shape, table.inputs)


class ExpertsMethod(Method):
    def apply(self, layer: Any, x: Tensor, **options: Any) -> Tensor:
        stacks = [matrices_of(own) or own for own in (layer.w13_weight, layer.w2_weight)]
        return experts.run_layer(mix, layer, x, stacks, options)


def mix(x: Tensor, gate_up: Any, down: Any, weights: Tensor, chosen: Tensor) -> Tensor:
    """As `ops.moe.mix`, where either stack may be quantised."""

    def expert(number: int, rows: Tensor) -> Tensor:
        both = product(rows, gate_up[number])
        if is_native(both):
            return product(kernels.gate(both, "silu"), down[number])
        return product(moe.swiglu(both), down[number])

    return moe.each_on_its_tokens(expert, x, weights, chosen)


def product(x: Tensor, weight: Tensor | Quantised, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Quantised):
        return multiply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)
