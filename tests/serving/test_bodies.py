"""Counting and writing JSON in pieces gives what doing it at once gives, and prompts are paced."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import body, pieces, weight

TEXT = st.text('\\",[{é', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXT, inner, max_size=5),
)


def containers(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(containers, items)) if isinstance(value, (dict, list)) else 0


@given(VALUES)
def test_pieces_join_into_the_same_json(value):
    with mock.patch.multiple(pieces, _ITEMS=3, _CHARACTERS=2):
        assert json.loads(pieces.to_json(value)) == value


@given(st.lists(VALUES, max_size=4), st.integers(1, 9))
def test_containers_are_counted_exactly_wherever_a_piece_ends(value, piece):
    raw, count = json.dumps(value), containers(value)
    with mock.patch.multiple(body, _PIECE=piece, MAX_CONTAINERS=count):
        assert body.parse(raw) == value
        with pytest.raises(UnsupportedError, match="arrays and objects"):
            body.parse(f"[{raw}]")


@pytest.mark.parametrize(
    ("n", "stop", "at_once"),
    [
        (1, None, 512),
        (1, "a" * 1024, 512),
        (4, ["a"] * 4, 128),
        (1, ["a"] * 1024, 64),
        (999, [], 2),
    ],
)
def test_fewer_prompts_enter_at_once_with_many_samples_or_stops(n, stop, at_once):
    assert weight.prompts_at_once(SimpleNamespace(n=n, stop=stop), 256) == at_once
