"""Products with quantised weights: by the native kernels, the Triton ones, or PyTorch ops."""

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
