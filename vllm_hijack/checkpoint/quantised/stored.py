"""A quantised matrix that passes for a plain tensor on its way through a class's `load_weights`.

Slicing, reshaping and reordering it only move its indices, so every class's way of fusing and
splitting layers works unchanged. Any other use gets the dequantised values.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from vllm_hijack.ops.quantised import Levels, rows_in_band

_ops = torch.ops.aten
_SAME = (_ops.alias, _ops.detach, _ops.clone, _ops._to_copy)
_RESHAPES = (_ops.view, _ops._unsafe_view)
_MOVES = (
    _ops.cat, _ops.permute, _ops.select, _ops.slice, _ops.split, _ops.split_with_sizes,
    _ops.squeeze, _ops.t, _ops.transpose, _ops.unbind, _ops.unsqueeze,
)  # fmt: skip


class Source(NamedTuple):
    rows: int
    inputs: int
    #: Takes the numbers of some rows.
    read: Callable[[Tensor], Levels]

    def floats(self, rows: Tensor) -> Tensor:
        whole, step = (
            torch.empty(len(rows), self.inputs, dtype=torch.float32),
            rows_in_band(self.inputs),
        )
        for into, band in zip(whole.split(step), rows.split(step)):
            into.copy_(self.read(band).floats())
        return whole


class Stored(Tensor):
    source: Source
    #: For each element, its row and its column in the source.
    places: tuple[Tensor, Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, source: Source, places: tuple[Tensor, Tensor] | None = None) -> Stored:
        if places is None:
            rows, columns = (torch.arange(size, dtype=torch.int32) for size in source[:2])
            places = rows[:, None].expand(source[:2]), columns.expand(source[:2])
        make = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
        made = make(cls, places[0].shape, dtype=torch.float32, device="cpu")
        made.source, made.places = source, places
        return made

    def watched(self, tell: Callable[[], None]) -> Stored:
        """The same, but it tells when its values are read."""

        def read(rows: Tensor) -> Levels:
            tell()
            return self.source.read(rows)

        return self.of(self.source._replace(read=read), self.places)

    def as_matrix(self) -> Source | None:
        """What this holds, if it is a matrix of the source's rows and columns."""
        if self.dim() != 2:
            return None
        rows, columns = self.places[0][:, 0].long(), self.places[1][0].long()
        for axis, own in zip((1, 0), self.places):
            if own.stride(axis) and not own.eq(own.narrow(axis, 0, 1)).all():
                return None
        read, is_whole = self.source.read, columns.equal(torch.arange(self.source.inputs))

        def own_rows(some: Tensor) -> Levels:
            return read(rows[some]) if is_whole else read(rows[some]).columns(columns)

        return Source(len(rows), len(columns), own_rows)

    def floats(self) -> Tensor:
        if matrix := self.as_matrix():
            return matrix.floats(torch.arange(matrix.rows))
        return self.source.floats(torch.arange(self.source.rows))[self.places]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, kwargs = op.overloadpacket, kwargs or {}
        given = [own for own in tree_flatten((args, kwargs))[0] if isinstance(own, Tensor)]
        source = getattr(given[0], "source", None)

        def on(change: Callable[[Stored], Tensor]) -> Any:
            own = tree_map(lambda x: change(x) if isinstance(x, Stored) else x, (args, kwargs))
            return (Tensor.reshape if kind in _RESHAPES else op)(*own[0], **own[1])

        if source is None or any(getattr(own, "source", None) is not source for own in given):
            return on(Stored.floats)
        if kind in _SAME:
            return cls.of(source, args[0].places)
        if kind not in _RESHAPES + _MOVES:
            return on(Stored.floats)
        rows, columns = on(lambda own: own.places[0]), on(lambda own: own.places[1])
        if isinstance(rows, Tensor):
            return cls.of(source, (rows, columns))
        return [cls.of(source, both) for both in zip(rows, columns)]
