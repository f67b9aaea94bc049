"""Paged attention, for prefill and decode. `ops.attention` is its reference."""

from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl
from packaging.version import Version

from vllm_hijack.ops.triton.launch import card_of, launch

#: A larger head is taken in parts, or its tiles would not fit in shared memory.
_WIDEST = 256
_MOST_SPLITS = 32
#: No context is split into shorter runs, as far as the host knows its length.
_KEYS_PER_SPLIT = 256
#: An older Triton reports an error when it tries to load the next tile through a table.
_PREFETCHES = Version(triton.__version__) >= Version("3.3")


class Cache(NamedTuple):
    #: Both are contiguous, and `[blocks, block_size, kv_heads, head_size]`. In the layout of vLLM's
    #: xformers backend, the keys are `[blocks, kv_heads, head_size / x, block_size, x]` and the
    #: values `[blocks, kv_heads, head_size, block_size]`.
    keys: torch.Tensor
    values: torch.Tensor
    #: `[sequences, blocks]`.
    tables: torch.Tensor
    #: For a cache of bytes, the number that each stands for, before the scales.
    numbers: Optional[torch.Tensor] = None
    key_scale: float = 1.0
    value_scale: float = 1.0


class Prompts(NamedTuple):
    """A step's own tokens, which are the last of each sequence."""

    #: The first row of each sequence, and then the number of rows.
    starts: torch.Tensor
    longest: int
    #: Beside a cache in xformers' layout, or with none, their keys and values.
    keys: Optional[torch.Tensor] = None
    values: Optional[torch.Tensor] = None


def attend(
    output: torch.Tensor,
    query: torch.Tensor,
    lengths: torch.Tensor,
    cache: Optional[Cache],
    prompts: Optional[Prompts],
    scale: float,
    window: Optional[int] = None,
    alibi_slopes: Optional[torch.Tensor] = None,
    soft_cap: Optional[float] = None,
    sinks: Optional[torch.Tensor] = None,
) -> None:
    """Fill `output`, which is contiguous. Without `prompts`, a row is a sequence's last token.

    All but the cache is `[tokens, heads, head_size]`, and dense within a token. A sequence of
    length 0 gives zeros.
    """
    (tokens, heads, size), card = query.shape, card_of(query.device)
    starts, longest, *own = prompts or (lengths, 1, None, None)
    keys, values = (query if each is None else each for each in own)
    stored = cache or Cache(query, query, lengths)
    plain, kv_heads, block = stored.keys.dim() == 4, keys.shape[1], 0
    if cache:
        block, kv_heads = cache.values.shape[1:3] if plain else cache.values.shape[:0:-2]

    padded = min(max(triton.next_power_of_2(size), 16), _WIDEST)
    row_bytes, parts = padded * (4 if card.widens else query.element_size()), -(-size // padded)
    roomy = plain and card.shared >= 160 << 10
    tile = min(max((16 << 10 if roomy else 8 << 10) // row_bytes, 16), 64)
    prefetches = _PREFETCHES and plain and parts == 1 and 8 * tile * row_bytes <= card.shared
    rows = tile * (1 + roomy) if prompts else 16  # the least that a product takes
    tiles, splits = triton.cdiv(longest * heads // kv_heads, rows), 1
    if not prompts:  # a few long sequences would leave most of the GPU's cores idle
        seen = min(stored.tables.shape[1] * block, window or 1 << 30)
        idle = triton.cdiv(2 * card.cores, max(tiles * kv_heads * tokens, 1))
        splits = max(min(idle, seen // _KEYS_PER_SPLIT, _MOST_SPLITS), 1)
    mixed = sums = output
    if splits > 1:
        mixed = query.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        sums = mixed.new_empty(tokens, heads, splits)

    launch(
        *(_attend, (tiles * splits, kv_heads * parts, len(lengths))),
        *(mixed, sums, query, keys, values, *stored[:3], starts, lengths),
        *(query if each is None else each for each in (alibi_slopes, sinks, stored.numbers)),
        *(query.stride(0), keys.stride(0), values.stride(0), stored.tables.stride(0), splits),
        *(scale, stored.key_scale, stored.value_scale),
        WINDOW=window or 0,
        CAP=float(soft_cap or 0),
        ALIBI=alibi_slopes is not None,
        SINKS=sinks is not None,
        PROMPTS=prompts is not None,
        OWN_KEYS=own[0] is not None,
        SPLIT=splits > 1,
        WIDEN=card.widens,
        BYTES=stored.numbers is not None,
        BLOCK=block,
        X=0 if plain else stored.keys.shape[-1],
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        SIZE=size,
        PADDED=padded,
        PARTS=parts,
        ROWS=rows,
        KEYS=tile,
        num_warps=8 if rows > 64 else 4,
        num_stages=2 if prefetches else 1,
    )
    if splits > 1:
        sizes = {"SIZE": size, "PADDED": padded, "MOST": _MOST_SPLITS}
        launch(_merge, (tokens * heads, parts), output, mixed, sums, splits, **sizes)


# fmt: off
@triton.jit(do_not_specialize=["tables", "lengths", "table_stride", "splits"])
def _attend(
    output: tl.tensor, sums: tl.tensor, query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_cache: tl.tensor, value_cache: tl.tensor, tables: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, slopes: tl.tensor, sinks: tl.tensor, numbers: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    table_stride: tl.tensor, splits: tl.tensor,
    scale: tl.tensor, key_scale: tl.tensor, value_scale: tl.tensor,
    WINDOW: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, SINKS: tl.constexpr,
    PROMPTS: tl.constexpr, OWN_KEYS: tl.constexpr, SPLIT: tl.constexpr, WIDEN: tl.constexpr,
    BYTES: tl.constexpr, BLOCK: tl.constexpr, X: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """One tile of a sequence's queries. The heads that share a key head are rows of one tile."""
    first_row, split = tl.program_id(0) // splits * ROWS, tl.program_id(0) % splits
    kv_head, part, sequence = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS, tl.program_id(2)
    length = tl.load(lengths + sequence)
    start, count, cached = sequence, 1, length
    if PROMPTS:
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
    if OWN_KEYS:
        cached = length - count
    if first_row >= count * GROUP:
        return

    rows, across = first_row + tl.arange(0, ROWS), part * PADDED + tl.arange(0, PADDED)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    positions, in_head, real = length - count + tokens, across < SIZE, tokens < count
    row = (start + tokens).to(tl.int64)
    queries = query + (row * query_stride + heads * SIZE)[:, None]
    stored: tl.constexpr = query.dtype.element_ty
    kind: tl.constexpr = tl.float32 if WIDEN else stored
    q = tl.load(queries + across[None, :], mask=real[:, None] & in_head[None, :], other=0.0)

    # The softmax so far. The top is finite, since a tile may hide every key from a row.
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 0, tl.float32)
    if SINKS:  # the first split counts them
        top = tl.maximum(tl.load(sinks + heads).to(tl.float32), top)
        total += (split == 0).to(tl.float32)
    if ALIBI:
        slope = tl.load(slopes + heads)[:, None]
    mixed = tl.full([ROWS, PADDED], 0, tl.float32)
    begin, end = 0, tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    if WINDOW > 0:
        begin = tl.maximum(length - count + first_row // GROUP + 1 - WINDOW, 0)
    if SPLIT:  # by the length as it is now, since a graph's launch serves every length
        span = (end - begin + splits * KEYS - 1) // (splits * KEYS) * KEYS
        begin += split * span
        end = tl.minimum(begin + span, end)

    for first_key in range(begin, end, KEYS):
        at = first_key + tl.arange(0, KEYS)
        if BLOCK > 0:
            old = at < cached
            block = tl.load(tables + sequence * table_stride + at // BLOCK, mask=old, other=0)
            if X == 0:
                head = ((block.to(tl.int64) * BLOCK + at % BLOCK) * KV_HEADS + kv_head) * SIZE
                k_at, v_at = head[None, :] + across[:, None], head[:, None] + across[None, :]
            else:
                page, slot = (block.to(tl.int64) * KV_HEADS + kv_head) * (SIZE * BLOCK), at % BLOCK
                in_page = across // X * (BLOCK * X) + across % X
                k_at = (page + slot * X)[None, :] + in_page[:, None]
                v_at = (page + slot)[:, None] + (across * BLOCK)[None, :]
            k = tl.load(key_cache + k_at, mask=in_head[:, None] & old[None, :], other=0)
            v = tl.load(value_cache + v_at, mask=old[:, None] & in_head[None, :], other=0)
            if BYTES:
                k = (tl.load(numbers + k.to(tl.int32)) * key_scale).to(stored)
                v = (tl.load(numbers + v.to(tl.int32)) * value_scale).to(stored)
        else:
            k, v = tl.full([PADDED, KEYS], 0, stored), tl.full([KEYS, PADDED], 0, stored)
        if OWN_KEYS:
            new, own = (at >= cached) & (at < length), (start + at - cached).to(tl.int64)
            k_at = (own * key_stride)[None, :] + (kv_head * SIZE + across)[:, None]
            v_at = (own * value_stride)[:, None] + (kv_head * SIZE + across)[None, :]
            k = tl.load(keys + k_at, mask=in_head[:, None] & new[None, :], other=k)
            v = tl.load(values + v_at, mask=new[:, None] & in_head[None, :], other=v)

        if PARTS == 1:
            scores = tl.dot(q.to(kind), k.to(kind), allow_tf32=False)
        else:  # a score needs the whole head, though this tile gives only a part of the result
            scores = tl.full([ROWS, KEYS], 0, tl.float32)
            for done in range(0, SIZE, 64):
                deep = done + tl.arange(0, 64)
                mask = real[:, None] & (deep < SIZE)[None, :]
                left = tl.load(queries + deep[None, :], mask=mask, other=0.0)
                seen_keys = (deep < SIZE)[:, None] & old[None, :]
                right = tl.load(key_cache + head[None, :] + deep[:, None], mask=seen_keys, other=0)
                scores += tl.dot(left.to(kind), right.to(kind), allow_tf32=False)
        scores *= scale
        if CAP > 0:
            scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))  # CAP * tanh(scores / CAP)
        behind = positions[:, None] - at[None, :]
        if ALIBI:
            scores -= slope * behind.to(tl.float32)
        seen = behind >= 0
        if WINDOW > 0:
            seen = seen & (behind < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * fade[:, None] + tl.dot(shares.to(kind), v.to(kind), allow_tf32=False)
        top, total = new_top, total * fade + tl.sum(shares, 1)

    total = tl.maximum(total, 1e-30)  # a split may have had no key
    place = (row * (KV_HEADS * GROUP) + heads) * splits + split
    written = real[:, None] & in_head[None, :]
    tl.store(output + place[:, None] * SIZE + across[None, :], mixed / total[:, None], mask=written)
    if SPLIT:
        tl.store(sums + place, top + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    output: tl.tensor, mixed: tl.tensor, sums: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, MOST: tl.constexpr,
) -> None:
    """One head's result from those of its splits. `sums` has the logarithm of each one's weight."""
    head, across = tl.program_id(0).to(tl.int64), tl.program_id(1) * PADDED + tl.arange(0, PADDED)
    place, real = head * splits + tl.arange(0, MOST), tl.arange(0, MOST) < splits
    weights = tl.load(sums + place, mask=real, other=float("-inf"))
    weights = tl.exp(weights - tl.max(weights, 0))
    at, mask = place[:, None] * SIZE + across[None, :], real[:, None] & (across < SIZE)[None, :]
    result = tl.sum(tl.load(mixed + at, mask=mask, other=0.0) * weights[:, None], 0)
    tl.store(output + head * SIZE + across, result / tl.sum(weights, 0), mask=across < SIZE)
