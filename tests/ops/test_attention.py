import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops import attention
from vllm_hijack.ops.attention import Span, attend, make_tiles, slots_of

CPU = torch.device("cpu")


def by_definition(q, k, v, scale, causal, window, slopes, cap, sinks):
    """One sequence, one query and one head at a time, in float64."""
    output = torch.zeros(*q.shape[:2], v.shape[-1], dtype=torch.float64)
    for row in range(len(q)):
        position = len(k) - len(q) + row
        seen = (
            torch.arange(max(position + 1 - (window or 10**6), 0), position + 1)
            if causal
            else torch.arange(len(k))
        )
        for head in range(q.shape[1]):
            shared = head // (q.shape[1] // k.shape[1])
            scores = k[seen, shared].double() @ q[row, head].double() * scale
            if cap:
                scores = cap * (scores / cap).tanh()
            if slopes is not None:
                scores += slopes[head] * (seen - position)
            if sinks is not None:
                scores = torch.cat((scores, sinks[head, None]))
            output[row, head] = scores.softmax(0)[: len(seen)] @ v[seen, shared].double()
    return output


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9) | st.just(1), st.integers(0, 60)), max_size=5),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    block_size=st.sampled_from([1, 8, 16]),
    window=st.none() | st.integers(1, 20),
    alibi=st.booleans(),
    cap=st.sampled_from([None, 0.7]),
    sink=st.booleans(),
    causal=st.sampled_from([True, True, False]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    tile=st.sampled_from([2, 128]),
)
def test_attention_is_as_defined(
    monkeypatch,
    shapes,
    kv_heads,
    group,
    sizes,
    block_size,
    window,
    alibi,
    cap,
    sink,
    causal,
    dtype,
    tile,
):
    monkeypatch.setattr(attention, "TILE_QUERIES", tile)
    torch.manual_seed(0)
    if not causal:
        window, alibi = None, False
    blocks = iter(torch.randperm(400).tolist())
    # Whatever a sequence doesn't own is NaN, so reading it shows.
    keys, values = (torch.full((400 * block_size, kv_heads, n), np.nan, dtype=dtype) for n in sizes)
    slopes = torch.rand(kv_heads * group) if alibi else None
    sinks = 3 * torch.randn(kv_heads * group) if sink else None
    query = torch.randn(sum(n for n, _ in shapes), kv_heads * group, sizes[0] + 1).to(dtype)[
        ..., 1:
    ]
    spans, expected = [], []
    for own, (count, context) in zip(query.split([n for n, _ in shapes]), shapes):
        length = count + context if causal else context + 1
        table = [next(blocks) for _ in range(-(-length // block_size))]
        spans.append(Span(count, slots_of(table, length, block_size)))
        slots = [table[i // block_size] * block_size + i % block_size for i in range(length)]
        k, v = (torch.randn(length, kv_heads, n).to(dtype) for n in sizes)
        keys[slots], values[slots] = k, v
        expected.append(by_definition(own, k, v, 0.4, causal, window, slopes, cap, sinks))

    tiles = make_tiles(spans, CPU, window, causal)
    output = attend(query, keys, values, tiles, 0.4, window, slopes, cap, sinks)
    assert output.shape == (len(query), kv_heads * group, sizes[1])
    if shapes:
        torch.testing.assert_close(output, torch.cat(expected).to(dtype))


def pairs(tiles):
    return [tile.rows.numel() * tile.slots.shape[1] for tile in tiles]


def test_no_tile_is_a_prompt_squared():
    tiles = make_tiles([Span(8000, np.arange(8000))], CPU)
    assert max(pairs(tiles)) <= attention.TILE_PAIRS
    assert len({tile.slots.untyped_storage().data_ptr() for tile in tiles}) == 1


def test_short_sequences_are_not_padded_to_a_long_one():
    lengths = [8000] + [20 + i % 30 for i in range(255)]
    tiles = make_tiles([Span(1, np.arange(n)) for n in lengths], CPU)
    assert sum(pairs(tiles)) < 1.5 * sum(lengths)
    assert len(tiles) < 6


def test_a_table_that_is_too_short_is_an_error():
    with pytest.raises(ValueError, match="can't hold 17 tokens"):
        slots_of([3], 17, 16)
