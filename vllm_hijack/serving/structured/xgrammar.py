"""Keep from xgrammar, which is vLLM's default from 0.6.5, what it would overlook or crash on.

A schema that refers to itself may crash it, so each constraint is tried in another process first.
"""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from functools import lru_cache

from vllm_hijack.compat.requests import xgrammar_follows_root
from vllm_hijack.serving.helper import START_SECONDS, Helper
from vllm_hijack.serving.structured import schemas
from vllm_hijack.serving.structured.constraint import Constraint

_TRIAL = Helper("compile")


def overlooks(schema: schemas.Schema) -> bool:
    """It overlooks most of the keywords that outlines does, or hands the schema to it."""
    is_recursive = any(own.get("$ref") == "#" for own in schemas.each(schema))
    return bool(schemas.overlooked(schema, "outlines")) or (
        is_recursive and not xgrammar_follows_root()
    )


async def try_apart(wanted: Constraint) -> None:
    """Raises only if it ends that process or takes too long. Any other error is vLLM's to give."""
    if wanted.kind != "choice":
        text = json.dumps(wanted.value) if wanted.kind == "json" else wanted.value
        await asyncio.wrap_future(_TRIAL.thread.submit(_try, wanted.field, wanted.kind, text))


@lru_cache(maxsize=64)
def _try(field: str, kind: str, text: str) -> None:
    _TRIAL.call(field, _compile, "json", "{}", seconds=START_SECONDS)  # for the imports
    _TRIAL.call(field, _compile, kind, text)


def _compile(kind: str, text: str) -> None:
    with suppress(Exception):
        import xgrammar

        letters = xgrammar.TokenizerInfo([bytes([own]) for own in range(256)], stop_token_ids=[0])
        compiler = xgrammar.GrammarCompiler(letters, max_threads=1, cache_enabled=False)
        compiled = getattr(compiler, f"compile_{'json_schema' if kind == 'json' else kind}")(text)
        xgrammar.GrammarMatcher(compiled).fill_next_token_bitmask(
            xgrammar.allocate_token_bitmask(1, letters.vocab_size)
        )
