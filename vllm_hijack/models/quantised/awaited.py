"""A layer's weight before it has loaded. It takes no memory, and notes what is written to it.

vLLM's loaders write a tensor into a band of a parameter's rows. If that tensor is quantised, it is
packed and kept instead. So the checkpoint decides which layers are, and no list is consulted.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from vllm_hijack.checkpoint.quantised.rounding import rounded
from vllm_hijack.checkpoint.quantised.stored import Source, Stored
from vllm_hijack.ops.quantised import Packed, pack, stack
from vllm_hijack.runtime.quantised import KEY

_DATA: Any = Tensor.data


class Awaited(nn.Parameter):
    """It becomes a plain parameter again when all of its rows have come."""

    arrivals: Arrivals

    @classmethod
    def like(cls, parameter: Tensor, transposed: bool = False, padded: bool = False) -> Awaited:
        """One on the default device. The last rows of a `padded` one are never read."""
        blank = torch.full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)
        made: Any = nn.Parameter(blank, requires_grad=False)
        vars(made).update(vars(parameter), arrivals=Arrivals(made, transposed, padded))
        made.__class__ = cls
        return made

    @property
    def data(self) -> Tensor:
        return _Window.onto(self.arrivals.whole, self.arrivals)

    @data.setter
    def data(self, value: Tensor) -> None:
        """A class that gives the parameter memory of its own gets dequantised weights there."""
        self.__class__ = self.arrivals.kind
        del self.arrivals
        _DATA.__set__(self, value)

    def __getitem__(self, index: Any) -> Tensor:
        return self.data[index]

    def copy_(self, source: Any, non_blocking: bool = False) -> Tensor:
        return self.data.copy_(source)


class _Window(Tensor):
    """A view without values, which still knows its place in the parameter."""

    arrivals: Arrivals

    @classmethod
    def onto(cls, view: Any, arrivals: Arrivals) -> Any:
        if type(view) is not Tensor:
            return view
        window = view.as_subclass(cls)
        window.arrivals = arrivals
        return window

    def copy_(self, source: Any, non_blocking: bool = False) -> Tensor:
        self.arrivals.write(self.as_subclass(Tensor), source)
        return self

    fill_ = copy_  # type: ignore[assignment]

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].copy_(value)

    @classmethod
    def __torch_function__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arrivals = getattr(args[0], "arrivals", None)
        if arrivals is None or re.fullmatch(r"[a-z]\w*_|__i(add|sub|mul|truediv)__", f.__name__):
            raise RuntimeError("the class computes with a weight that has not yet loaded")
        with torch._C.DisableTorchFunctionSubclass():
            return cls.onto(f(*args, **kwargs or {}), arrivals)


class Arrivals:
    def __init__(self, parameter: Awaited, transposed: bool, padded: bool) -> None:
        self._parameter, self._transposed, self._padded = parameter, transposed, padded
        self.kind, self._device = type(parameter), parameter.device
        *_, self._rows, self._inputs = self._turned(parameter).shape
        self.whole = self._turned(
            torch.empty(self._turned(parameter).shape, device="meta", dtype=parameter.dtype)
        )
        self._left = torch.ones(self.whole.numel() // self._inputs, dtype=torch.bool, device="cpu")
        self._parts: dict[int, Packed] = {}
        self._plain: Tensor | None = None
        #: How a tensor that is not quantised is to be, if at all.
        self.rounding: str | None = None
        self.stays_plain = False

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self._transposed else tensor

    def write(self, view: Tensor, value: Any) -> None:
        if not view.numel() or (self._padded and self._parts and not isinstance(value, Tensor)):
            return
        if not isinstance(value, Tensor) or value.shape != view.shape:
            value = torch.as_tensor(value).expand(view.shape)  # raises for a wrong shape
        if view.dim() > 2:
            for one, own in zip(view.unbind(), value.unbind()):
                self.write(one, own)
            return
        view, value = self._turned(view), self._turned(value)
        if view.dim() != 2 or view.shape[1] != self._inputs or not view.is_contiguous():
            raise RuntimeError("the class writes something other than whole rows of a layer")
        start, count = int(view.storage_offset()) // self._inputs, len(view)
        if source := self._quantised(value):
            count = self._rows - start if self._padded else count
            numbers = torch.arange(count).clamp(max=source.rows - 1)
            self._parts[start] = pack(
                lambda rows: source.read(numbers[rows]), count, self._inputs, self._device
            )
        else:
            self._as_plain()[start : start + count] = value
        self._left[start : start + count] = False
        if not self._left.any():
            self.finish()

    def _quantised(self, value: Tensor) -> Source | None:
        if self.stays_plain or self._plain is not None:
            return None
        if isinstance(value, Stored):
            return value.as_matrix()
        return rounded(value, self.rounding) if self.rounding else None

    def _as_plain(self) -> Tensor:
        """A parameter is quantised in all of its rows, or in none."""
        if self._plain is None:
            self._plain = torch.empty(
                len(self._left), self._inputs, dtype=self.whole.dtype, device=self._device
            )
            for start, part in self._parts.items():
                self._plain[start : start + part.rows] = torch.cat(list(stack([part]).bands()))
            self._parts.clear()
        return self._plain

    def finish(self) -> None:
        """Rows that never came are NaNs."""
        parameter = self._parameter
        if not isinstance(parameter, Awaited):
            return
        if self._left.any() or not self._parts:
            self._as_plain()[self._left] = torch.nan
            parameter.data = self._turned(self._as_plain().view(self._turned(self.whole).shape))
            return
        matrices: list[list[Packed]] = [[] for _ in range(len(self._left) // self._rows)]
        for start in sorted(self._parts):
            matrices[start // self._rows].append(self._parts.pop(start))
        parameter.data = _DATA.__get__(parameter)
        vars(parameter)[KEY] = [stack(matrices.pop(0)) for _ in range(len(matrices))]
