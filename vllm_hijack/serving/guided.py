"""Compile the guided decoding that a request asks for, in another process."""

from __future__ import annotations

import asyncio
import inspect
import os
from typing import Any, NamedTuple

import cloudpickle

from vllm_hijack.compat.requests import guide_arguments
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import body, drift
from vllm_hijack.serving.helper import KEPT, START_SECONDS, Helper
from vllm_hijack.serving.masks import Compiled

_GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_COMPILER = Helper("compile")


class Guide(NamedTuple):
    #: The request's field that asked for it.
    field: str
    backend: str
    grammar: bool
    #: What vLLM's builder takes before the tokenizer.
    arguments: tuple[Any, ...]


def guide_of(request: Any) -> str | None:
    """The one field by which the request asks for guided decoding, if any."""
    asked = [name for name in _GUIDES if getattr(request, name)]
    if hasattr(getattr(request, "tool_choice", None), "function"):
        asked.append("tool_choice")
    wanted = request.response_format
    if wanted and wanted.type == "json_schema":
        if getattr(wanted.json_schema, "json_schema", None) is None:
            raise UnsupportedError("response_format needs json_schema.schema. Add the schema.")
        asked.append("response_format")
    elif wanted and wanted.type == "json_object" and not {"guided_json", "tool_choice"} & {*asked}:
        asked.append("response_format")
    if len(asked) > 1:
        raise UnsupportedError(f"{' and '.join(asked)} can't both be followed. Send one of them.")
    if isinstance(request.guided_json, str) and request.guided_json:
        body.parse(request.guided_json, "guided_json")
    return asked[0] if asked else None


async def from_request(backend: str, request: Any, tokenizer: Any) -> Compiled | None:
    """vLLM 0.6.2 builds a guide from the whole request."""
    if (field := guide_of(request)) is None:
        return None
    # Messages hold pydantic's lazy iterators, which can't be pickled, and no guide needs them.
    request = request.model_copy(update={"messages": [], "prompt": ""})
    guide = Guide(field, backend, bool(request.guided_grammar), (backend, request))
    return await _compile(guide, tokenizer)


async def from_params(params: Any, tokenizer: Any) -> Compiled | None:
    """Later releases build it from `GuidedDecodingParams`, which may ask for nothing."""
    asked = [name for name in _GUIDES if getattr(params, name.removeprefix("guided_"))]
    if not (asked or params.json_object):
        return None
    field = asked[0] if asked else "response_format"
    guide = Guide(field, params.backend, bool(params.grammar), (params,))
    return await _compile(guide, tokenizer)


async def settle(request: Any, engine: Any) -> None:
    """Leave the request one guide, in a field that vLLM reads. Raises if it can't be followed."""
    if (field := guide_of(request)) is None:
        return
    if request.use_beam_search:
        raise UnsupportedError(f"Beam search can't follow {field}. Go without one of them.")
    if field != "response_format":
        request.response_format = None
    elif request.response_format.type == "json_schema":
        request.guided_json = request.response_format.json_schema.json_schema
    # For a schema vLLM would take the enforcer, which fails on `additionalProperties: false`.
    default = (await engine.get_decoding_config()).guided_decoding_backend
    request.guided_decoding_backend = request.guided_decoding_backend or default
    if request.stream:  # otherwise an error still comes in time
        params = request.to_sampling_params(request.min_tokens or 1).guided_decoding
        await from_params(params, await engine.get_tokenizer(None))


async def _compile(guide: Guide, tokenizer: Any) -> Compiled:
    def run() -> bytes:
        _COMPILER.keep(guide.field, "tokenizer", tokenizer)
        _COMPILER.call(guide.field, _warm_up, guide.backend, guide.grammar, seconds=START_SECONDS)
        return _COMPILER.call(guide.field, _build, guide.arguments)

    pickled = await asyncio.wrap_future(_COMPILER.thread.submit(run))
    return Compiled(guide.field, guide.backend, guide.grammar, pickled)


def _warm_up(backend: str, grammar: bool) -> None:
    """The first guide also compiles the backend's kernels, and indexes the tokenizer."""
    drift.prepare(backend, grammar)
    if KEPT.get(backend) is not KEPT["tokenizer"]:
        _build(guide_arguments(backend, f"{os.getpid()}"))  # unlikely to be in the cache on disk
        KEPT[backend] = KEPT["tokenizer"]


def _build(arguments: tuple[Any, ...]) -> bytes:
    from vllm.model_executor import guided_decoding

    stock = inspect.unwrap(guided_decoding.get_guided_decoding_logits_processor)
    return cloudpickle.dumps(asyncio.run(stock(*arguments, KEPT["tokenizer"])))
