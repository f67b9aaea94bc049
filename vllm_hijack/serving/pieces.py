"""Move large values about in pieces. One call of json or pickle keeps the GIL until it is done."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from itertools import islice
from typing import Any

_ITEMS, _CHARACTERS, _ENTRIES = 256, 1 << 20, 1 << 14
dumps = partial(json.dumps, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def to_json(value: Any) -> bytes:
    return b"".join(piece.encode() for piece in _pieces(value, depth=5))


def _pieces(value: Any, depth: int) -> Iterator[str]:
    """Only the outer levels are split, since those are what grow with a request."""
    if isinstance(value, str) and len(value) > _CHARACTERS:
        starts = range(0, len(value), _CHARACTERS)
        yield '"'
        yield from (dumps(value[start : start + _CHARACTERS])[1:-1] for start in starts)
        yield '"'
    elif depth and isinstance(value, dict) and 0 < len(value) <= _ITEMS:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{dumps(str(key))}:"
            yield from _pieces(item, depth - 1)
        yield "}"
    elif depth and isinstance(value, list) and value:
        # Log-probabilities and token ids are many and small. Choices and prompts may be large.
        each = len(value) <= _ITEMS and depth > 2
        for start in range(0, len(value), 1 if each else _ITEMS):
            yield "," if start else "["
            if each:
                yield from _pieces(value[start], depth - 1)
            else:
                yield dumps(value[start : start + _ITEMS])[1:-1]
        yield "]"
    else:
        yield dumps(value)


class Columns:
    """A long list of log-probabilities, as a few plain lists that pickle quickly."""

    def __init__(self, steps: list[Any]) -> None:
        entries = [entry for step in steps if step for entry in step.values()]
        self._sizes = [None if step is None else len(step) for step in steps]
        self._tokens = [token for step in steps if step for token in step]
        self._values = [entry.logprob for entry in entries]
        self._ranks = [entry.rank for entry in entries]
        self._texts = [entry.decoded_token for entry in entries]

    def steps(self) -> list[Any]:
        from vllm.sequence import Logprob

        rows = zip(self._tokens, self._values, self._ranks, self._texts)
        return [
            None if size is None else {t: Logprob(*rest) for t, *rest in islice(rows, size)}
            for size in self._sizes
        ]


def pack(result: Any) -> None:
    held = [
        (owner, name, steps) for owner, name in _holders(result) if (steps := getattr(owner, name))
    ]
    if sum(len(steps) * len(steps[-1] or ()) for _, _, steps in held) > _ENTRIES:
        for owner, name, steps in held:
            setattr(owner, name, Columns(steps))


async def unpacked(results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    try:
        async for result in results:
            for owner, name in _holders(result):
                if isinstance(columns := getattr(owner, name), Columns):
                    setattr(owner, name, columns.steps())
            yield result
    finally:
        await results.aclose()


def _holders(result: Any) -> list[tuple[Any, str]]:
    return [(result, "prompt_logprobs"), *((output, "logprobs") for output in result.outputs)]
