"""Products in which each row has a matrix of its own: mixtures of experts, and LoRA adapters.

Other products are torch's. To do these there, the host would have to know each group's size.
"""

from typing import Any, NamedTuple, Optional

import torch
import triton
import triton.language as tl

from vllm_hijack.ops.triton.launch import card_of, launch, rows_of


class Groups(NamedTuple):
    #: The rows, sorted by their group.
    order: torch.Tensor
    #: Where each group begins in that order, and then where the last one ends.
    bounds: torch.Tensor


class Clamped(NamedTuple):
    """gpt-oss's experts, which have biases, and whose gate and up take turns in one matrix."""

    gate_up_bias: torch.Tensor
    down_bias: torch.Tensor
    alpha: float
    limit: float


def group_rows(chosen: torch.Tensor, count: int) -> Groups:
    """Group rows by their number below `count`. Rows with -1 are in no group."""
    numbers, order = chosen.flatten().sort(stable=True)
    firsts = torch.arange(count + 1, dtype=numbers.dtype, device=numbers.device)
    return Groups(order, torch.searchsorted(numbers, firsts))


def add_products_(
    output: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, groups: Groups, scale: float = 1
) -> None:
    """As `ops.lora.add_products_`, for an `output` with dense rows."""
    _multiply_(output, x, weights, groups, SCALE=float(scale), ADDS=True)


def mix(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    chosen: torch.Tensor,
    clamped: Optional[Clamped] = None,
) -> torch.Tensor:
    """As `ops.moe.mix`. The activation is fused with the first product."""
    (tokens, count), (experts, hidden, inner) = chosen.shape, down.shape
    groups = group_rows(chosen, experts)
    first_bias, last_bias, alpha, limit = clamped or (None, None, 1.0, 0.0)
    between, results = x.new_empty(tokens * count, inner), x.new_empty(tokens * count, hidden)
    _multiply_(between, x, gate_up, groups, first_bias, FAN=count, ALPHA=alpha, LIMIT=limit)
    _multiply_(results, between, down, groups, last_bias, weights.contiguous())
    # Not atomic sums in the kernel, whose order would differ from run to run.
    return results.view(tokens, count, hidden).sum(1)


def _multiply_(
    output: torch.Tensor,
    x: torch.Tensor,
    matrices: torch.Tensor,
    groups: Groups,
    bias: Optional[torch.Tensor] = None,
    shares: Optional[torch.Tensor] = None,
    **options: Any,
) -> None:
    (count, width, depth), pairs, card = matrices.shape, len(output), card_of(x.device)
    x = rows_of(x, depth)
    rows, columns = (16, 64) if pairs <= 16 * count else (64, 128)
    # No tile spans two groups, so each group may have one that is not full.
    tiles = min(pairs, pairs // rows + count)
    launch(
        *(_multiply, (tiles * triton.cdiv(width, columns),)),
        *(output, x, matrices, *groups, *(x if own is None else own for own in (bias, shares))),
        *(output.stride(0), x.stride(0), *matrices.stride()),
        **{"FAN": 1, "ALPHA": 0.0, "LIMIT": 0.0, "SCALE": 1.0, "ADDS": False, **options},
        BIAS=bias is not None,
        SHARES=shares is not None,
        WIDEN=card.widens,
        COUNT=count,
        PADDED=max(triton.next_power_of_2(count), 2),  # the interpreter of 3.0 fails on 1
        WIDTH=width,
        DEPTH=depth,
        ROWS=rows,
        COLUMNS=columns,
        STEP=32 if card.widens else 128 // matrices.element_size(),
        num_stages=3 if card.shared >= 96 << 10 else 2,
    )


# fmt: off
@triton.jit
def _multiply(
    output: tl.tensor, x: tl.tensor, matrices: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    bias: tl.tensor, shares: tl.tensor, output_stride: tl.tensor, x_stride: tl.tensor,
    group_stride: tl.tensor, column_stride: tl.tensor, depth_stride: tl.tensor,
    FAN: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SCALE: tl.constexpr,
    ADDS: tl.constexpr, BIAS: tl.constexpr, SHARES: tl.constexpr, WIDEN: tl.constexpr,
    COUNT: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    # fmt: on
    """A tile of one group's product. `FAN` rows of the output share a row of `x`.

    With an `ALPHA` the product is gated, and the output half as wide. With a `LIMIT` it is clamped.
    """
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, each = tl.program_id(0) // strips, tl.arange(0, PADDED)
    sizes = tl.load(bounds + each + 1, mask=each < COUNT, other=0)
    sizes -= tl.load(bounds + each, mask=each < COUNT, other=0)
    tiles = (sizes + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(passed.to(tl.int64), 0)
    if group >= COUNT:
        return
    at = tl.load(bounds + group) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
    at += tl.arange(0, ROWS)
    real = at < tl.load(bounds + group + 1)
    rows = tl.load(order + at, mask=real, other=0)

    first = tl.program_id(0) % strips * COLUMNS
    across, deep = first + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    columns = across
    if ALPHA > 0 and LIMIT == 0:  # each column of gate, and then that of up
        columns = across // 2 + across % 2 * (WIDTH // 2)
    lefts = x + (rows // FAN * x_stride)[:, None] + deep[None, :]
    rights = matrices + group * group_stride + (columns * column_stride)[None, :]
    rights += (deep * depth_stride)[:, None]
    kind: tl.constexpr = tl.float32 if WIDEN else matrices.dtype.element_ty
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, DEPTH, STEP):
        left = tl.load(lefts + done, mask=real[:, None] & (done + deep < DEPTH)[None, :], other=0.0)
        inside = (done + deep < DEPTH)[:, None] & (across < WIDTH)[None, :]
        right = tl.load(rights + done * depth_stride, mask=inside, other=0.0)
        product += tl.dot(left.to(kind), right.to(kind), allow_tf32=False)

    if BIAS:
        product += tl.load(bias + group * WIDTH + columns, mask=across < WIDTH)[None, :]
    if SHARES:
        product *= tl.load(shares + rows, mask=real)[:, None]
    starts = output + (rows * output_stride)[:, None]
    if ALPHA > 0:
        gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS // 2, 2]))
        if LIMIT > 0:
            gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        halved = (first // 2 + tl.arange(0, COLUMNS // 2))[None, :]
        gated = gate / (1 + tl.exp(-ALPHA * gate)) * up
        tl.store(starts + halved, gated, mask=real[:, None] & (halved < WIDTH // 2))
    else:
        written = real[:, None] & (across < WIDTH)[None, :]
        product *= SCALE
        if ADDS:
            product += tl.load(starts + across[None, :], mask=written)
        tl.store(starts + across[None, :], product, mask=written)
