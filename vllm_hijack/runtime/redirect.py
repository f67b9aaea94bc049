"""Send tensors that vLLM puts on a literal "cuda" to the profile's device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

from vllm_hijack.runtime.device import home, is_host


class CudaRedirect(TorchFunctionMode):
    """A context manager. It slows every torch call inside it, so keep it off a forward."""

    def __init__(self) -> None:
        super().__init__()
        self._device = home().type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": self._device}
        elif func is torch.device and args and _is_cuda(args[0]):
            args = (self._device,)
        elif func is torch.Tensor.cuda:
            return args[0].to(self._device)
        return func(*args, **kwargs)


@contextmanager
def cuda_generator_redirected() -> Iterator[None]:
    """For the while, `torch.cuda`'s random generator is that of the profile's device."""
    own = torch if is_host(home()) else getattr(torch, home().type)
    before = {n: getattr(torch.cuda, n) for n in ("get_rng_state", "set_rng_state", "manual_seed")}
    vars(torch.cuda).update({name: getattr(own, name) for name in before})
    try:
        yield
    finally:
        vars(torch.cuda).update(before)


def _is_cuda(device: object) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "cuda"
