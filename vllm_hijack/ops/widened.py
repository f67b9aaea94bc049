"""Run other people's 16-bit code on a processor that has no 16-bit arithmetic."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vllm_hijack.ops.linear import is_slow

_PRODUCTS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
    torch.bmm,
}


def widening(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Within this, products that torch would take in scalar code are taken in float32."""
    return _Widening(dtype) if device.type == "cpu" and is_slow(dtype) else nullcontext()


class _Widening(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if f not in _PRODUCTS or not args or args[0].dtype != self._dtype:
            return f(*args, **kwargs)
        named = {key: self._wide(own) for key, own in kwargs.items()}
        return f(*map(self._wide, args), **named).to(self._dtype)

    def _wide(self, value: Any) -> Any:
        return value.float() if getattr(value, "dtype", None) == self._dtype else value
