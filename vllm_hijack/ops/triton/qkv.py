"""From the projection to attention in one kernel: split, norms, rotary and the cache write."""

from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl

from vllm_hijack.ops.triton.launch import card_of, launch
from vllm_hijack.ops.triton.rowwise import Norm


class Rotary(NamedTuple):
    """As `ops.rotary.rotate_` takes them, and contiguous."""

    positions: torch.Tensor
    cos_sin: torch.Tensor
    neox_style: bool


def prepare(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    rotary: Optional[Rotary] = None,
    norms: Optional[tuple[Norm, Norm]] = None,
) -> torch.Tensor:
    """Norm and then rotate each head of query and key. Cache key and value, and return the query.

    Args:
        query, key, value: `[tokens, heads * head_size]` with dense rows, as views of a packed qkv.
        cache: `[2, blocks, block_size, kv_heads, head_size]`, contiguous.
        slots: `[tokens]`. A token whose slot is negative is not cached.
        norms: The query's and the key's, with one epsilon and one offset.
    """
    tokens, (kv_heads, size) = len(query), cache.shape[3:]
    heads = query.shape[1] // size if rotary or norms else 0  # or the query is ready as it is
    # Not in place, since each element is read by two threads: its own, and its pair's.
    output = query.new_empty(query.shape) if heads else query
    padded = triton.next_power_of_2(size)
    rows = max(card_of(query.device).tile // padded, 1)
    positions, cos_sin, neox_style = rotary or (slots, query, False)
    q_norm, k_norm = norms or [Norm(query, 0.0)] * 2
    launch(
        *(_prepare, (triton.cdiv(tokens * heads, rows) + triton.cdiv(tokens * kv_heads, rows),)),
        *(output, query, key, value, cache[0], cache[1], slots, positions, cos_sin),
        *(q_norm.weight, k_norm.weight, tokens, query.stride(0), key.stride(0), value.stride(0)),
        NORMS=norms is not None,
        EPSILON=q_norm.epsilon,
        OFFSET=q_norm.offset,
        TURNED=cos_sin.shape[1] if rotary else 0,
        NEOX=neox_style,
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PADDED=padded,
        ROWS=rows,
    )
    return output


# fmt: off
@triton.jit
def _turn(
    heads: tl.tensor, real: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor, weight: tl.tensor,
    NORMS: tl.constexpr, EPSILON: tl.constexpr, OFFSET: tl.constexpr, TURNED: tl.constexpr,
    NEOX: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:
    """`heads` and `positions` are columns of pointers, with a row for each head."""
    across = tl.arange(0, PADDED)[None, :]
    own = tl.load(heads + across, mask=real & (across < SIZE), other=0.0).to(tl.float32)
    if NORMS:
        factor = (1 / tl.sqrt(tl.sum(own * own, 1) / SIZE + EPSILON))[:, None]
        own *= factor * (tl.load(weight + across, mask=across < SIZE).to(tl.float32) + OFFSET)
    if TURNED > 0:
        turns = across < TURNED
        if NEOX:
            first, angle = across < TURNED // 2, across % (TURNED // 2)
            pair = (across + TURNED // 2) % TURNED
        else:
            first, angle, pair = across % 2 == 0, across // 2, across ^ 1
        other = tl.load(heads + pair, mask=real & turns, other=0.0).to(tl.float32)
        if NORMS:
            scale = tl.load(weight + pair, mask=turns, other=0.0).to(tl.float32) + OFFSET
            other *= factor * scale
        angles = cos_sin + tl.load(positions, mask=real, other=0) * TURNED + angle
        cos = tl.load(angles, mask=real & turns, other=1.0).to(tl.float32)
        sin = tl.load(angles + TURNED // 2, mask=real & turns, other=0.0).to(tl.float32)
        own = own * cos + other * tl.where(first, -sin, sin)
    return own


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    output: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, key_cache: tl.tensor,
    value_cache: tl.tensor, slots: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, tokens: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    NORMS: tl.constexpr, EPSILON: tl.constexpr, OFFSET: tl.constexpr, TURNED: tl.constexpr,
    NEOX: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """A tile of heads. The first tiles are those of key and value, and the rest the query's."""
    tile, key_tiles = tl.program_id(0), (tokens * KV_HEADS + ROWS - 1) // ROWS
    down, across = tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, PADDED)[None, :]
    if tile < key_tiles:
        token, head = (tile * ROWS + down) // KV_HEADS, (tile * ROWS + down) % KV_HEADS * SIZE
        slot = tl.load(slots + token, mask=token < tokens, other=-1)
        k = _turn(key + token * key_stride + head, slot >= 0, positions + token, cos_sin, k_weight,
                  NORMS, EPSILON, OFFSET, TURNED, NEOX, SIZE, PADDED)
        at, real = slot * (KV_HEADS * SIZE) + head + across, (slot >= 0) & (across < SIZE)
        tl.store(key_cache + at, k, mask=real)
        v = tl.load(value + token * value_stride + head + across, mask=real)
        tl.store(value_cache + at, v, mask=real)
    elif HEADS > 0:
        row = (tile - key_tiles) * ROWS + down
        q = _turn(query + row // HEADS * query_stride + row % HEADS * SIZE, row < tokens * HEADS,
                  positions + row // HEADS, cos_sin, q_weight,
                  NORMS, EPSILON, OFFSET, TURNED, NEOX, SIZE, PADDED)
        tl.store(output + row * SIZE + across, q, mask=(row < tokens * HEADS) & (across < SIZE))
