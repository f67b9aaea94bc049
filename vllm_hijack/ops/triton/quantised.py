"""The product with quantised weights, which are read as `ops.quantised` packs them.

Levels are exact in 16 bits, so the scales are applied to each step's float32 sum.
"""

from functools import cache
from typing import Optional

import torch
import triton
import triton.language as tl

from vllm_hijack.ops.quantised import STRIP, Quantised
from vllm_hijack.ops.triton.launch import card_of, launch, rows_of


def multiply(
    x: torch.Tensor, weight: Quantised, bias: Optional[torch.Tensor] = None
) -> torch.Tensor:
    """As `ops.quantised.multiply`, with a result in the dtype of `x`."""
    (outputs, inputs), first = weight.shape, 0
    flat = rows_of(x, inputs)
    y, rows = flat.new_empty(len(flat), outputs), 16 if len(flat) <= 16 else 64
    columns = 128 if x.is_cpu else max(rows, 32)  # narrow, so that a decode step has many programs
    for part in weight.parts:
        form, into = part.form, y[:, first:]
        table = _table(form.table, x.device) if form.table else None
        optional = {
            **dict(zip(("STEPS", "MINIMA", "ZEROS"), part.scaling[1:])),
            **{"ORDER": part.order, "TABLE": table, "BIAS": bias if bias is None else bias[first:]},
        }
        planes = [own.view(torch.int32) for own in (part.low, part.tensors[bool(form.planes[1])])]
        launch(
            _product,
            (triton.cdiv(len(flat), rows), triton.cdiv(part.rows, columns)),
            *(into, flat, *planes, part.scaling.scales),
            *(flat if own is None else own for own in optional.values()),
            *(len(flat), y.stride(0), flat.stride(0)),
            **{name: own is not None for name, own in optional.items()},
            **dict(zip(("LOW", "HIGH"), form.planes)),
            ZERO=form.zero,
            FP8=form.fp8,
            SPAN=form.span,
            GROUP=part.group,
            WIDTH=part.rows,
            INPUTS=inputs,
            DEPTH=part.depth,
            WIDEN=card_of(x.device).widens,
            STRIP=STRIP,
            ROWS=rows,
            COLUMNS=columns,
            STEP=next(n for n in (64, 32, 16) if part.group % n == part.depth % n == 0),
        )
        first += part.rows
    return y.view(*x.shape[:-1], outputs)


@cache
def _table(levels: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(levels, dtype=torch.int32, device=device)


# fmt: off
@triton.jit
def _product(
    y: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor, scales: tl.tensor,
    steps: tl.tensor, minima: tl.tensor, zeros: tl.tensor, order: tl.tensor, table: tl.tensor,
    bias: tl.tensor, tokens: tl.tensor, y_stride: tl.tensor, x_stride: tl.tensor,
    STEPS: tl.constexpr, MINIMA: tl.constexpr, ZEROS: tl.constexpr, ORDER: tl.constexpr,
    TABLE: tl.constexpr, BIAS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    ZERO: tl.constexpr, FP8: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr, WIDEN: tl.constexpr,
    STRIP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    # fmt: on
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    across = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns = tl.minimum(across, WIDTH - 1)
    strips, lanes = (columns // STRIP).to(tl.int64), columns % STRIP
    groups: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    spans: tl.constexpr = (groups + SPAN - 1) // SPAN
    kind: tl.constexpr = tl.float32 if WIDEN else x.dtype.element_ty
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, DEPTH, STEP):
        deep = done + tl.arange(0, STEP)
        inputs = deep
        if ORDER:
            inputs = tl.load(order + deep)
        real = (rows < tokens)[:, None] & ((inputs >= 0) & (inputs < INPUTS))[None, :]
        left = tl.load(x + (rows * x_stride)[:, None] + inputs[None, :], mask=real, other=0.0)

        at = (strips * (DEPTH * LOW // 32) * STRIP + lanes)[None, :]
        words = tl.load(low + at + (deep // (32 // LOW) * STRIP)[:, None])
        codes = words >> (deep % 4 * 8 + deep // 4 * LOW % 8)[:, None] & ((1 << LOW) - 1)
        if HIGH > 0:
            at = (strips * (DEPTH * HIGH // 32) * STRIP + lanes)[None, :]
            words = tl.load(high + at + (deep // (32 // HIGH) * STRIP)[:, None])
            above = words >> (deep % 4 * 8 + deep // 4 * HIGH % 8)[:, None] & ((1 << HIGH) - 1)
            codes = codes | above << LOW
        if TABLE:
            codes = tl.load(table + codes)
        if FP8:  # by its bits, since older cards have no such dtype
            halves = ((codes & 127) << 7 | (codes & 128) << 8).to(tl.int16)
            levels = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            levels = (codes - ZERO).to(tl.float32)

        fine = (strips * groups + done // GROUP) * STRIP + lanes
        coarse = (strips * spans + done // (GROUP * SPAN)) * STRIP + lanes
        least = tl.load(scales + coarse).to(tl.float32)
        scale = least
        if STEPS:
            scale *= tl.load(steps + fine).to(tl.float32)
        product += tl.dot(left.to(kind), levels.to(kind), allow_tf32=False) * scale[None, :]
        if MINIMA:
            least = tl.load(minima + coarse).to(tl.float32)
        if ZEROS:
            least *= tl.load(zeros + fine).to(tl.float32)
        if MINIMA or ZEROS:
            product -= tl.sum(left.to(tl.float32), 1)[:, None] * least[None, :]

    if BIAS:
        product += tl.load(bias + columns)[None, :]
    written = (rows < tokens)[:, None] & (across < WIDTH)[None, :]
    tl.store(y + (rows * y_stride)[:, None] + across[None, :], product, mask=written)
