"""Paged attention in Triton, with a window, a soft cap and sinks. `ops.attention` is its reference.

It reads the cache as vLLM's xformers backend lays it out, and never waits for the host.
"""

# Triton reads the annotations as they are written, so they are not postponed here.
from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl

#: Of one tile of queries, keys or values. A T4 has 64 KiB of shared memory for them all.
_TILE_BYTES = 8 << 10


class Cache(NamedTuple):
    #: `[blocks, kv_heads, head_size / x, block_size, x]`, contiguous.
    keys: torch.Tensor
    #: `[blocks, kv_heads, head_size, block_size]`, contiguous.
    values: torch.Tensor
    #: `[sequences, blocks]`.
    tables: torch.Tensor
    #: For a cache of bytes, the number that each stands for, before the scales.
    numbers: Optional[torch.Tensor] = None
    key_scale: float = 1.0
    value_scale: float = 1.0


class Prompts(NamedTuple):
    """A step's own tokens, which are the last of each sequence. The cache may lack them."""

    keys: torch.Tensor
    values: torch.Tensor
    #: The first row of each sequence, and then the number of rows.
    starts: torch.Tensor
    longest: int


def attend(
    output: torch.Tensor,
    query: torch.Tensor,
    lengths: torch.Tensor,
    cache: Optional[Cache],
    prompts: Optional[Prompts],
    scale: float,
    window: Optional[int] = None,
    soft_cap: Optional[float] = None,
    sinks: Optional[torch.Tensor] = None,
    widen: bool = False,
) -> None:
    """Fill `output`, which is contiguous. Without `prompts`, a row is a sequence's last token.

    All but the cache is `[tokens, heads, head_size]`, and dense within a token. `widen`
    multiplies in float32. A V100 needs that: Triton aborts on some products for its tensor cores.
    """
    _, heads, size = query.shape
    keys, values, starts, longest = prompts or (query, query, lengths, 1)
    # In place of what is absent the kernel gets any tensor, and reads none of it.
    stored = cache or Cache(query, query, lengths)
    kv_heads = (stored.values if cache else keys).shape[1]
    padded = max(triton.next_power_of_2(size), 16)
    tile = min(max(_TILE_BYTES // (padded * (4 if widen else query.element_size())), 16), 64)
    rows = tile if prompts else 16  # the least that a product takes
    _attend[len(lengths), kv_heads, triton.cdiv(longest * heads // kv_heads, rows)](
        *(output, query, keys, values, stored.keys, stored.values, stored.tables, starts, lengths),
        *(query if own is None else own for own in (sinks, stored.numbers)),
        *(query.stride(0), keys.stride(0), values.stride(0), stored.tables.stride(0)),
        *(scale, stored.key_scale, stored.value_scale),
        WINDOW=window or 0,
        CAP=float(soft_cap or 0),
        SINKS=sinks is not None,
        PROMPTS=prompts is not None,
        WIDEN=widen,
        BYTES=stored.numbers is not None,
        BLOCK=stored.values.shape[3] if cache else 0,
        X=stored.keys.shape[-1],
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        SIZE=size,
        PADDED=padded,
        ROWS=rows,
        KEYS=tile,
        num_stages=1,
    )


# fmt: off
@triton.jit
def _attend(
    output: tl.tensor, query: tl.tensor, keys: tl.tensor, values: tl.tensor, key_cache: tl.tensor,
    value_cache: tl.tensor, tables: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    sinks: tl.tensor, numbers: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor, key_scale: tl.tensor, value_scale: tl.tensor,
    WINDOW: tl.constexpr, CAP: tl.constexpr, SINKS: tl.constexpr, PROMPTS: tl.constexpr,
    BYTES: tl.constexpr, BLOCK: tl.constexpr, X: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, WIDEN: tl.constexpr,
) -> None:
    # fmt: on
    """One tile of a sequence's queries. The heads that share a key head are rows of one tile."""
    sequence, kv_head, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    length = tl.load(lengths + sequence)
    if PROMPTS:
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
        cached = length - count
    else:
        start, count, cached = sequence, 1, length
    if first_row >= count * GROUP:
        return

    rows, across = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    positions, in_head = length - count + tokens, across < SIZE
    real = (tokens < count)[:, None] & in_head[None, :]
    row = (start + tokens).to(tl.int64)[:, None]
    in_row = heads[:, None] * SIZE + across[None, :]
    q = tl.load(query + row * query_stride + in_row, mask=real, other=0.0)
    stored: tl.constexpr = query.dtype.element_ty
    if WIDEN:
        q = q.to(tl.float32)

    # The softmax so far. The top is finite, since a tile may hide every key from a row.
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if SINKS:
        top, total = tl.load(sinks + heads).to(tl.float32), total + 1
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    begin, end = 0, tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    if WINDOW > 0:
        begin = tl.maximum(length - count + first_row // GROUP + 1 - WINDOW, 0)

    for first_key in range(begin, end, KEYS):
        at = first_key + tl.arange(0, KEYS)
        k, v = tl.zeros([PADDED, KEYS], stored), tl.zeros([KEYS, PADDED], stored)
        if BLOCK > 0:
            old = at < cached
            block = tl.load(tables + sequence * table_stride + at // BLOCK, mask=old, other=0)
            page, slot = (block.to(tl.int64) * KV_HEADS + kv_head) * (SIZE * BLOCK), at % BLOCK
            k_at = (page + slot * X)[None, :] + (across // X * (BLOCK * X) + across % X)[:, None]
            v_at = (page + slot)[:, None] + (across * BLOCK)[None, :]
            k = tl.load(key_cache + k_at, mask=in_head[:, None] & old[None, :], other=0)
            v = tl.load(value_cache + v_at, mask=old[:, None] & in_head[None, :], other=0)
            if BYTES:
                k = (tl.load(numbers + k.to(tl.int32)) * key_scale).to(stored)
                v = (tl.load(numbers + v.to(tl.int32)) * value_scale).to(stored)
        if PROMPTS:
            new, own = (at >= cached) & (at < length), (start + at - cached).to(tl.int64)
            k_at = (own * key_stride)[None, :] + (kv_head * SIZE + across)[:, None]
            v_at = (own * value_stride)[:, None] + (kv_head * SIZE + across)[None, :]
            k = tl.load(keys + k_at, mask=in_head[:, None] & new[None, :], other=k)
            v = tl.load(values + v_at, mask=new[:, None] & in_head[None, :], other=v)

        scores = tl.dot(q, k.to(q.dtype), allow_tf32=False) * scale
        if CAP > 0:
            scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))  # CAP * tanh(scores / CAP)
        behind = positions[:, None] - at[None, :]
        seen = behind >= 0
        if WINDOW > 0:
            seen = seen & (behind < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        more = tl.dot(shares.to(q.dtype), v.to(q.dtype), allow_tf32=False)
        mixed = mixed * fade[:, None] + more
        top, total = new_top, total * fade + tl.sum(shares, 1)

    result = (mixed / total[:, None]).to(stored)
    tl.store(output + row * (KV_HEADS * GROUP * SIZE) + in_row, result, mask=real)
