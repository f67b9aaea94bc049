"""The one form in which quantised weights are held, and its reference in PyTorch ops.

    weight = scales * steps * (level - zero) - minima * zeros

`steps` and `zeros` have a number for each group of a row's inputs, and `scales` and `minima` one
for each `span` of groups. Absent `steps` are 1. With only one of `minima` and `zeros`, the other is
`scales` or 1. With neither, nothing is subtracted.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

#: Rows lie side by side in strips. Rows and inputs are padded to `ALIGN`, and groups to a strip.
STRIP, ALIGN = 16, 32
#: Weights that are unpacked at a time, so that no temporary tensor is large.
BAND = 1 << 20


class Form(NamedTuple):
    bits: int
    zero: int = 0
    #: The level of each 4-bit code, where it is not the code itself.
    table: tuple[int, ...] = ()
    #: A code is an E4M3 number.
    fp8: bool = False
    span: int = 1

    @property
    def planes(self) -> tuple[int, int]:
        """How many of a code's bits are in `low` and in `high`."""
        low = 8 if self.bits == 8 else 4 if self.bits >= 4 else 2
        return low, self.bits - low


class Scaling(NamedTuple):
    scales: Tensor
    steps: Tensor | None = None
    minima: Tensor | None = None
    zeros: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> Any:
        return Scaling(*(own if own is None else change(own) for own in self))  # type: ignore[arg-type]

    def by_group(self, span: int) -> tuple[Tensor, Tensor | None]:
        """The scale and the minimum of each group, in float32."""
        scales, steps, minima, zeros = self.map(Tensor.float)
        minima = scales if minima is None and zeros is not None else minima

        def times(coarse: Tensor, fine: Tensor | None) -> Tensor:
            coarse = coarse.repeat_interleave(span, 1) if span > 1 else coarse
            return coarse if fine is None else coarse[:, : fine.shape[1]] * fine

        return times(scales, steps), minima if minima is None else times(minima, zeros)


class Levels(NamedTuple):
    """Some rows, with a byte for each code. Every format is read into this."""

    form: Form
    codes: Tensor
    scaling: Scaling
    #: The inputs in a group, or else each input's group.
    group: int | Tensor

    def groups(self) -> Tensor:
        """Each input's group."""
        if isinstance(self.group, Tensor):
            return self.group
        return torch.arange(self.codes.shape[1], device=self.codes.device) // self.group

    def floats(self) -> Tensor:
        form, codes = self.form, self.codes
        if form.fp8:  # by its bits, since not every device has the dtype
            halves = (codes.short() & 127) << 7 | (codes.short() & 128) << 8
            levels = halves.view(torch.float16).float() * 256
        elif form.table:
            levels = torch.tensor(form.table, device=codes.device)[codes.long()].float()
        else:
            levels = codes.float()
        (scales, minima), groups = self.scaling.by_group(form.span), self.groups()
        weights = levels.sub_(form.zero).mul_(scales.index_select(1, groups))
        return weights if minima is None else weights.sub_(minima.index_select(1, groups))

    def columns(self, chosen: Tensor) -> Levels:
        """Only these inputs, as for one rank of a layer that is split by them."""
        groups, span = self.groups()[chosen], self.form.span
        first, last = int(groups.min()) // span, int(groups.max()) // span + 1
        kept = [slice(first * n, last * n) for n in (1, span, 1, span)]
        scaling = (own if own is None else own[:, k] for own, k in zip(self.scaling, kept))
        return Levels(self.form, self.codes[:, chosen], Scaling(*scaling), groups - first * span)  # type: ignore[arg-type]


class Packed(NamedTuple):
    """Rows in the layout that the kernels read.

    A plane is `[strips, words, STRIP, 4]` bytes. Byte `i` of a word has the codes of its inputs
    `i`, `i + 4` and so on, from the lowest bits up. Each of `scaling` is `[strips, groups, STRIP]`.
    """

    form: Form
    rows: int
    inputs: int
    group: int
    low: Tensor
    high: Tensor | None
    scaling: Scaling
    #: Where inputs are sorted by their group: for each stored one, which it is, or -1 for padding.
    order: Tensor | None

    @property
    def depth(self) -> int:
        """The stored inputs, with their padding."""
        return self.low.shape[1] * 32 // self.form.planes[0]

    @property
    def tensors(self) -> list[Tensor]:
        """Those that have a place for each row."""
        return [own for own in (self.low, self.high, *self.scaling) if own is not None]

    def with_tensors(self, tensors: Iterable[Tensor], rows: int) -> Packed:
        given = iter(tensors)
        low, high = next(given), None if self.high is None else next(given)
        scaling = self.scaling.map(lambda _: next(given))
        return self._replace(rows=rows, low=low, high=high, scaling=scaling)

    def floats(self, rows: Tensor) -> Tensor:
        """These rows' weights in float32."""
        strips, lanes, (below, above) = rows // STRIP, rows % STRIP, self.form.planes
        codes = fields(self.low[strips, :, lanes].flatten(1), below, 4)
        if self.high is not None:
            codes |= fields(self.high[strips, :, lanes].flatten(1), above, 4) << below
        scaling = self.scaling.map(lambda own: own[strips, :, lanes])
        stored = Levels(self.form, codes, scaling, self.group).floats()
        if self.order is None:
            return stored[:, : self.inputs]
        return stored.index_select(1, self.order.argsort()[-self.inputs :])


@dataclass(eq=False)
class Quantised:
    """A matrix whose parts lie one below another. A fused layer's may differ in their form."""

    parts: Sequence[Packed]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.rows for part in self.parts), self.parts[0].inputs

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for part in self.parts for own in part.tensors)

    def bands(self) -> Iterator[Tensor]:
        """The weights in float32, some rows at a time."""
        for part in self.parts:
            rows = torch.arange(part.rows, device=part.low.device)
            yield from map(part.floats, rows.split(rows_in_band(part.inputs)))


def multiply(x: Tensor, weight: Quantised, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with a result in float32. Any device can run it."""
    wide = x.float()
    y = torch.cat([linear(wide, band) for band in weight.bands()], -1)
    return y if bias is None else y + bias


def fields(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte for each code of the last axis. Each `run` of bytes gives its lowest bits first."""
    runs = packed.contiguous().view(torch.uint8).unflatten(-1, (-1, run))
    codes = [runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(codes, -2).flatten(-3)


def rows_in_band(inputs: int) -> int:
    return max(BAND // inputs // ALIGN, 1) * ALIGN


def pack(read: Callable[[slice], Levels], rows: int, inputs: int, device: torch.device) -> Packed:
    """Pack a matrix that `read` gives some rows at a time."""
    whole, step = None, rows_in_band(inputs)
    for start in range(0, rows, step):
        band = _pack(read(slice(start, min(start + step, rows))))
        if whole is None:
            strips, order = _up(rows, ALIGN) // STRIP, band.order
            empty = (own.new_empty(strips, *own.shape[1:], device=device) for own in band.tensors)
            whole = band.with_tensors(empty, rows)
            whole = whole._replace(order=order if order is None else order.to(device))
        for into, own in zip(whole.tensors, band.tensors):
            into[start // STRIP :][: len(own)] = own
    assert whole is not None
    return whole


def stack(parts: Iterable[Packed]) -> Quantised:
    """Neighbours that are alike become one part, and so take one pass of a kernel."""
    runs: list[list[Packed]] = []
    for part in parts:
        if runs and _can_follow(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return Quantised([_joined(run) if run[1:] else run[0] for run in runs])


def _joined(run: list[Packed]) -> Packed:
    tensors = map(torch.cat, zip(*(part.tensors for part in run)))
    return run[0].with_tensors(tensors, sum(part.rows for part in run))


def _can_follow(first: Packed, second: Packed) -> bool:
    def kind(part: Packed) -> Any:
        order = None if part.order is None else part.order.tolist()
        return part.form, part.group, order, part.scaling.map(lambda s: (s.dtype, s.shape[1]))  # type: ignore[arg-type, return-value]

    return first.rows % ALIGN == 0 and kind(first) == kind(second)


def _pack(levels: Levels) -> Packed:
    (rows, inputs), form = levels.codes.shape, levels.form
    group, order = _layout(levels.groups())
    codes = levels.codes if order is None else levels.codes[:, order.clamp(min=0).long()]
    codes = pad(codes, (0, -codes.shape[1] % ALIGN))
    groups, (below, above) = _up(codes.shape[1], group) // group, form.planes

    def in_strips(own: Tensor) -> Tensor:
        padded = pad(own, (0, 0) * (own.dim() - 1) + (0, -rows % ALIGN))
        return padded.unflatten(0, (-1, STRIP)).transpose(1, 2)

    counts = (_up(groups, form.span) // form.span, groups) * 2
    scaling = (
        own if own is None else in_strips(pad(own, (0, count - own.shape[1])))
        for own, count in zip(levels.scaling, counts)
    )
    low = in_strips(_to_plane(codes & (2**below - 1), below))
    high = in_strips(_to_plane(codes >> below, above)) if above else None
    return Packed(form, rows, inputs, group, low, high, Scaling(*scaling), order)  # type: ignore[arg-type]


def _layout(groups: Tensor) -> tuple[int, Tensor | None]:
    """The size of a stored group, and the inputs' order unless they can stay as they are."""
    sizes, places = torch.bincount(groups), torch.arange(len(groups), device=groups.device)
    group = _up(int(sizes.max()), STRIP if len(sizes) > 1 else ALIGN)
    if torch.equal(groups.long(), places // group):
        return group, None
    ordered, inputs = groups.long().sort(stable=True)
    order = torch.full([_up(len(sizes) * group, ALIGN)], -1, dtype=torch.int32, device=sizes.device)
    order[ordered * group + places - (sizes.cumsum(0) - sizes)[ordered]] = inputs.int()
    return group, order


def _to_plane(codes: Tensor, bits: int) -> Tensor:
    first, *others = codes.unflatten(1, (-1, 8 // bits, 4)).unbind(2)
    for place, own in enumerate(others, 1):
        first = first | own << place * bits
    return first


def _up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
