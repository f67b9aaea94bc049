"""What vLLM's layers call to use their weights, once those are quantised."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_hijack.ops.cpu import kernels
from vllm_hijack.runtime import experts
from vllm_hijack.runtime.quantised import is_native, matrices_of, mix, multiply

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase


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
