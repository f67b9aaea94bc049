"""A model of any size, run on the host in next to no memory or time.

Every parameter is an overlapping view of one short random vector, and a product with a parameter
is replaced by a cheap function of each row. The numbers mean nothing. But which of them depend on
which, and what the code asks of the host, are as in the real model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_hijack.models.backend.build import fill

_aten = torch.ops.aten
_OFFSETS = 4096
_ON_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def sandbox() -> Iterator[None]:
    """Seeded float32 on the host, leaving the process as it was."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    # Workers are forked later, and a fork of a thread that has used OpenMP hangs.
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


class StandIn(TorchDispatchMode):
    """Gives an empty model its parameters. Run the model inside this context."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        pool = torch.randn(max(sum(p.shape) for p in model.parameters()) + _OFFSETS)
        self._pool = pool.data_ptr()
        #: Operations whose result, or its shape, the host had to wait for.
        self.waits: list[str] = []

        def view(name: str, like: torch.Tensor) -> torch.Tensor:
            if not like.is_floating_point():
                return torch.zeros_like(like, device="cpu")
            return pool.as_strided(like.shape, [1] * like.dim(), int(torch.randint(_OFFSETS, ())))

        fill(model, view)

    def unnoted(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose waits don't count."""
        before = len(self.waits)
        result = function(*args, **kwargs)
        del self.waits[before:]
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (_aten.mm.default, _aten.bmm.default, _aten.addmm.default):
            *bias, rows, weight = args
            if weight.untyped_storage().data_ptr() == self._pool:
                return sum(bias, _cheap_product(rows, weight))
        if _waits(op, args):
            self.waits.append(op.overloadpacket.__name__.replace("_local_scalar_dense", "item"))
        return op(*args, **kwargs or {})


class Transfers(TorchFunctionMode):
    """Notes copies to and from the host, which on the host itself reach no operator."""

    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self._waits = waits

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(f, "__name__", ""), kwargs or {}
        uploads = name in ("tensor", "as_tensor") and kwargs.get("device") is not None
        if uploads or name in ("tolist", "numpy", "cpu", "new_tensor"):
            self._waits.append(name)
        return f(*args, **kwargs)


def _cheap_product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    inner, outer = weight.shape[-2:]
    own = rows[..., torch.arange(outer) % inner] * weight[..., :1, :]
    common = (rows * weight[..., None, :, 0]).sum(-1, keepdim=True) * inner**-0.5
    return 0.4 * (own + common * weight[..., -1:, :])


def _waits(op: Any, args: Any) -> bool:
    if op.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _ON_HOST.isdisjoint(op.tags)


def alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they differ by rounding only. A NaN is like nothing."""
    return first.shape == second.shape and bool((first - second).norm() <= 2e-4 * second.norm())


def brief(error: Exception) -> str:
    """What a model's code raised, to fit in a sentence."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:200]}"
