"""RMS norms and gated activations. Both compute in float32, and round once."""

from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl

from vllm_hijack.ops.triton.launch import card_of, launch, rows_of


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    #: Is added to the weight. Gemma's is 1.
    offset: int = 0


def rms_norm(
    norm: Norm, x: torch.Tensor, residual: Optional[torch.Tensor] = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of `x + residual` over the last dimension, and that sum."""
    width, output = x.shape[-1], x.new_empty(x.shape)
    total = x if residual is None else x.new_empty(x.shape)
    own, other = (rows_of(each, width) for each in (x, x if residual is None else residual))
    padded = triton.next_power_of_2(width)
    rows = max(card_of(x.device).tile // padded, 1)
    launch(
        *(_rms_norm, (triton.cdiv(len(own), rows),)),
        *(output, total, own, other, norm.weight, len(own), own.stride(0), other.stride(0)),
        EPSILON=norm.epsilon,
        OFFSET=norm.offset,
        ADDS=residual is not None,
        WIDTH=width,
        PADDED=padded,
        ROWS=rows,
        num_warps=8 if padded > 2048 else 4,
    )
    return output, total


def gate(x: torch.Tensor, activation: str) -> torch.Tensor:
    """`activation(first half) * second half`, for "silu", "gelu" or "gelu_tanh"."""
    own, width = rows_of(x, x.shape[-1]), x.shape[-1] // 2
    output = x.new_empty(*x.shape[:-1], width)
    tile = card_of(x.device).tile
    columns = min(triton.next_power_of_2(width), tile)
    rows = tile // columns
    launch(
        *(_gate, (triton.cdiv(len(own), rows), triton.cdiv(width, columns))),
        *(output, own, len(own), own.stride(0)),
        ACTIVATION=activation,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return output


# fmt: off
@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    output: tl.tensor, total: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    count: tl.tensor, x_stride: tl.tensor, residual_stride: tl.tensor,
    EPSILON: tl.constexpr, OFFSET: tl.constexpr, ADDS: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    across = tl.arange(0, PADDED)[None, :]
    real = (rows < count) & (across < WIDTH)
    own = tl.load(x + rows * x_stride + across, mask=real, other=0.0).to(tl.float32)
    if ADDS:
        more = tl.load(residual + rows * residual_stride + across, mask=real, other=0.0)
        own += more.to(tl.float32)
        tl.store(total + rows * WIDTH + across, own, mask=real)
    factor = 1 / tl.sqrt(tl.sum(own * own, 1) / WIDTH + EPSILON)
    scale = tl.load(weight + across, mask=across < WIDTH).to(tl.float32) + OFFSET
    tl.store(output + rows * WIDTH + across, own * factor[:, None] * scale, mask=real)


@triton.jit(do_not_specialize=["count"])
def _gate(
    output: tl.tensor, x: tl.tensor, count: tl.tensor, stride: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    across = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (rows < count) & (across < WIDTH)
    own = tl.load(x + rows * stride + across, mask=real).to(tl.float32)
    up = tl.load(x + rows * stride + WIDTH + across, mask=real).to(tl.float32)
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.math.erf(own * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        share = 1 / (1 + tl.exp(-1.5957691216057308 * (own + 0.044715 * own * own * own)))
    else:
        share = 1 / (1 + tl.exp(-own))
    tl.store(output + rows * WIDTH + across, own * share * up, mask=real)
