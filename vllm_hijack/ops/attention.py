"""Paged attention on PyTorch ops.

A step's work is cut into tiles of bounded size, once for all layers. So memory follows the
tokens present: no batch is padded to its longest sequence, and no score matrix is a prompt squared.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

#: The most (query, key) pairs in a tile, unless one query alone has more keys.
TILE_PAIRS = 1 << 18
#: The most keys gathered for a tile of several sequences.
TILE_KEYS = 1 << 13
#: The most queries of one sequence in a tile. Short tiles skip more of the causal mask.
TILE_QUERIES = 128


@dataclass(frozen=True)
class Span:
    """One sequence in a step. Its queries are its last `queries` tokens."""

    queries: int
    #: The row of the cache that holds each of its tokens, in order.
    slots: np.ndarray


@dataclass(frozen=True)
class Tile:
    """Queries, as `[sequences, queries]`, and the keys they may see, as `[sequences, keys]`."""

    rows: torch.Tensor
    query_positions: torch.Tensor
    slots: torch.Tensor
    key_positions: torch.Tensor
    #: Whether any pair in the tile must be hidden.
    masked: bool


def slots_of(block_table: Sequence[int], length: int, block_size: int) -> np.ndarray:
    """The cache rows of a sequence's first `length` tokens."""
    blocks = np.asarray(block_table[: -(-length // block_size)], dtype=np.int64)
    if len(blocks) * block_size < length:
        raise ValueError(f"{len(blocks)} blocks of {block_size} can't hold {length} tokens")
    return (blocks[:, None] * block_size + np.arange(block_size)).reshape(-1)[:length]


def make_tiles(
    spans: Sequence[Span], device: torch.device, window: int | None = None, causal: bool = True
) -> list[Tile]:
    """Cut a step into tiles. With a `window`, a token sees itself and `window - 1` before it."""
    tiles: list[Tile] = []
    singles: list[tuple[int, int, np.ndarray]] = []
    row = 0
    for span in spans:
        length = len(span.slots)
        start = length - span.queries if causal else 0
        if span.queries == 1:
            first = max(length - window, 0) if window else 0
            singles.append((row, first, span.slots[first:]))
        elif span.queries:
            # On the device once: each tile then holds views, which keeps the tiles linear in size.
            slots = torch.from_numpy(span.slots).to(device)[None]
            positions = torch.arange(max(length, span.queries), device=device)[None]
            seen = min(length, window + TILE_QUERIES) if window else length
            step = min(max(TILE_PAIRS // max(seen, 1), 1), TILE_QUERIES)
            for begin in range(start, start + span.queries, step):
                end = min(begin + step, start + span.queries)
                keys = slice(max(begin + 1 - window, 0) if window else 0, end if causal else length)
                own = positions[:, begin:end]
                tiles.append(
                    Tile(own + row - start, own, slots[:, keys], positions[:, keys], causal)
                )
        row += span.queries
    return tiles + [_stack(group, device) for group in _of_like_length(singles)]


def _of_like_length(
    singles: list[tuple[int, int, np.ndarray]],
) -> Iterator[list[tuple[int, int, np.ndarray]]]:
    """Group one-query sequences so that padding adds at most half again to any but the shortest."""
    group: list[tuple[int, int, np.ndarray]] = []
    for single in sorted(singles, key=lambda s: -len(s[2])):
        longest = len(group[0][2]) if group else 0
        if longest > 1.5 * len(single[2]) + 16 or longest * (len(group) + 1) > TILE_KEYS:
            yield group
            group = []
        group.append(single)
    if group:
        yield group


def _stack(group: list[tuple[int, int, np.ndarray]], device: torch.device) -> Tile:
    rows, firsts, sequences = zip(*group)
    width = len(sequences[0])
    slots = np.empty((len(group), width), dtype=np.int64)
    for padded, own in zip(slots, sequences):
        padded[: len(own)] = own
        # Pad with the sequence's own token: a mask can't hide a NaN that another request left.
        padded[len(own) :] = own[-1:]
    first = np.array(firsts)[:, None]
    last = first + [[len(own) - 1] for own in sequences]
    arrays = (np.array(rows)[:, None], last, slots, first + np.arange(width))
    rows_, last_, slots_, positions = (torch.from_numpy(a).to(device) for a in arrays)
    return Tile(rows_, last_, slots_, positions, masked=len(sequences[-1]) < width)


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    tiles: Sequence[Tile],
    scale: float,
    window: int | None = None,
    alibi_slopes: torch.Tensor | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention with float32 scores and sums.

    Args:
        query: `[tokens, heads, head_size]`.
        keys: `[slots, kv_heads, head_size]`, this step's keys included.
        values: `[slots, kv_heads, value_size]`.
        tiles: From `make_tiles`, for the same `window`.
        alibi_slopes: `[heads]`.
        sinks: `[heads]`. The score of one more key, which every query sees and whose value is 0.
    """
    tokens, heads, _ = query.shape
    kv_heads, value_size = values.shape[1:]
    group = heads // kv_heads
    output = query.new_empty(tokens, heads, value_size)
    for tile in tiles:
        batch, count = tile.rows.shape
        rows, slots = tile.rows.reshape(-1), tile.slots.reshape(-1)
        # A group's heads become more queries of their one key head, so no key is repeated.
        q = query.index_select(0, rows).float().mul_(scale)
        q = q.view(batch, count, kv_heads, group, -1).permute(0, 2, 3, 1, 4).flatten(2, 3)
        k = keys.index_select(0, slots).float().unflatten(0, tile.slots.shape)
        v = values.index_select(0, slots).float().unflatten(0, tile.slots.shape)

        scores = torch.matmul(q, k.permute(0, 2, 3, 1)).unflatten(2, (group, count))
        if soft_cap:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        if tile.masked or alibi_slopes is not None:
            ahead = tile.key_positions[:, None, :] - tile.query_positions[:, :, None]
            ahead = ahead[:, None, None]
            if alibi_slopes is not None:
                scores.addcmul_(alibi_slopes.view(kv_heads, group, 1, 1), ahead.float())
            hidden = (ahead > 0) | (ahead <= -window) if window else ahead > 0
            scores.masked_fill_(hidden, float("-inf"))

        shares = scores.softmax(-1)
        if sinks is not None:
            shares *= (scores.logsumexp(-1, True) - sinks.view(kv_heads, group, 1, 1)).sigmoid_()
        mixed = torch.matmul(shares.flatten(2, 3), v.transpose(1, 2))
        mixed = mixed.view(batch, heads, count, value_size).transpose(1, 2)
        output.index_copy_(0, rows, mixed.reshape(-1, heads, value_size).to(output.dtype))
    return output
