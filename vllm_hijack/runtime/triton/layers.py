"""Methods for vLLM's small layers. Each takes the `stock` one, which runs what a kernel can't."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from vllm_hijack.compat.layers import is_plain_norm
from vllm_hijack.ops.triton import rowwise
from vllm_hijack.ops.triton.rowwise import Norm
from vllm_hijack.runtime.device import home, is_host

Method = Callable[..., Any]


def norm_of(module: Any) -> Norm | None:
    """None for any class but vLLM's own two, since another may have its own formula."""
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    offset = {RMSNorm: 0, GemmaRMSNorm: 1}.get(type(module))
    if offset is None or not is_plain_norm(module):
        return None
    return Norm(module.weight, module.variance_epsilon, offset)


def _is_home(x: Tensor) -> bool:
    """Beside a GPU, a probe runs these layers on the host. Triton's interpreter must not take
    them: it changes `triton.language` for good, and nothing compiles after that."""
    return not x.is_cpu or is_host(home())


def _normalise(norm: Norm, x: Tensor, residual: Tensor | None) -> Any:
    both = rowwise.rms_norm(norm, x, residual)
    return both[0] if residual is None else both


def rms_norm(stock: Method) -> Method:
    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        if is_plain_norm(self) and _is_home(x):
            return _normalise(Norm(self.weight, self.variance_epsilon), x, residual)
        return stock(self, x, residual)

    return forward


def gemma_norm(stock: Method) -> Method:
    def forward(weight: Tensor, variance_epsilon: float, x: Tensor, residual: Any) -> Any:
        if _is_home(x):
            return _normalise(Norm(weight, variance_epsilon, offset=1), x, residual)
        return stock(weight, variance_epsilon, x, residual)

    return forward


def gate(stock: Method) -> Method:
    """For `SiluAndMul` and `GeluAndMul`."""
    names = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}

    def forward(self: Any, x: Tensor) -> Any:
        if _is_home(x):
            return rowwise.gate(x, names[vars(self).get("approximate")])
        return stock(self, x)

    return forward
