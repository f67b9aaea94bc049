"""Turn a request's text into prompts, and feed them to the engine, at a cost that stays its own."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

#: How many of this request's prompts may be in the engine at once.
AT_ONCE: ContextVar[int | None] = ContextVar("at_once", default=None)


def merged(original: Any, *iterators: Any, **options: Any) -> AsyncGenerator[Any, None]:
    """vLLM sends all of a request's prompts at once, and looks at each of them for every result."""
    width = AT_ONCE.get()
    if width is None or len(iterators) <= width:
        return original(*iterators, **options)
    left = enumerate(iterators)
    return _unwrapped(original(*(_in_turn(left) for _ in range(width)), **options))


async def _in_turn(left: Iterator[tuple[int, Any]]) -> AsyncGenerator[Any, None]:
    for index, results in left:
        try:
            async for result in results:
                yield index, result
        finally:
            await results.aclose()


async def _unwrapped(results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    try:
        async for _, result in results:
            yield result
    finally:
        await results.aclose()


def truncating(tokenizer: Any) -> Any:
    """A stand-in that truncates by itself. A fast tokenizer is locked for that, and is shared."""

    def encode(text: str, truncation: bool, max_length: int, **options: Any) -> Any:
        whole = tokenizer(text, return_special_tokens_mask=True, **options)
        own = [index for index, added in enumerate(whole.special_tokens_mask) if not added]
        if tokenizer.truncation_side == "right":
            own.reverse()
        cut = set(own[: max(len(whole.input_ids) - max_length, 0)])
        return SimpleNamespace(input_ids=[t for i, t in enumerate(whole.input_ids) if i not in cut])

    return encode
