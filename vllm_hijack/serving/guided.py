"""Build the guided decoding that a request asks for. vLLM's backends compile in another process."""

from __future__ import annotations

import asyncio
import inspect
import os
from typing import Any

import cloudpickle

from vllm_hijack.compat.requests import GuideCall, guide_arguments, guide_settings
from vllm_hijack.compat.serving import runs_v1
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import drift
from vllm_hijack.serving.helper import KEPT, START_SECONDS, Helper
from vllm_hijack.serving.masks import Compiled
from vllm_hijack.serving.structured import backends, constraint, guidance, xgrammar
from vllm_hijack.serving.structured.constraint import Constraint

_COMPILER = Helper("compile")


def as_ours(call: GuideCall) -> GuideCall | None:
    """None if it is left to a backend that came later, which compiles as it is first used."""
    if call.reasoner or getattr(call.options, "structural_tag", None):
        return None
    if call.backend in backends.OLDER or backends.is_ours(call.backend):
        return call
    wanted = call.backend in ("auto", "xgrammar") and constraint.of_options(call.options)
    if wanted and wanted.kind == "json" and xgrammar.overlooks(wanted.value):
        return call._replace(backend="auto") if backends.is_on() else None
    return None


async def for_server(call: GuideCall) -> guidance.Guide | Compiled | None:
    backend, options, tokenizer, _ = call
    read = constraint.of_request if hasattr(options, "response_format") else constraint.of_options
    if (wanted := read(options)) is None:
        return None
    chosen = await asyncio.to_thread(_choose, backend, wanted, tokenizer)
    return await _compile(chosen, wanted, tokenizer) if isinstance(chosen, str) else chosen


def _choose(backend: str, wanted: Constraint, tokenizer: Any) -> guidance.Guide | str:
    chosen = backends.choose(backend, wanted, tokenizer)
    # The enforcer has no grammars, and from 0.6.5 vLLM would fall back on a third backend.
    return "outlines" if isinstance(chosen, str) and wanted.kind == "grammar" else chosen


def for_llm(original: Any, call: GuideCall) -> Any:
    """The same for `LLM.generate`, which compiles in the caller's process."""
    backend, options, tokenizer, _ = call
    if (wanted := constraint.of_options(options)) is None:
        return None
    if not isinstance(chosen := _choose(backend, wanted, tokenizer), str):
        return chosen
    given = guide_arguments(chosen, *wanted[1:], local=True)
    processor = original(*given, tokenizer, **guide_settings(original))
    if wanted.kind != "grammar":
        return processor
    # outlines keeps a grammar's place in the processor, which every sample would share.
    return Compiled(wanted.field, chosen, True, cloudpickle.dumps(processor))


async def settle(request: Any, engine: Any) -> None:
    """Leave the request one guide, in a field that vLLM reads. Raises if it can't be followed."""
    if (wanted := constraint.of_request(request)) is None:
        return
    if request.use_beam_search:
        raise UnsupportedError(f"Beam search can't follow {wanted.field}. Go without one of them.")
    backend = await backend_of(request, engine)
    # V1 compiles apart from its steps, with the one backend that it has.
    ours = None if runs_v1(engine) else as_ours(_call_for(backend, wanted))
    if not ours and backend.startswith(("auto", "xgrammar")):
        await xgrammar.try_apart(wanted)
    if runs_v1(engine):
        return
    request.response_format = None
    if wanted.field == "response_format":
        request.guided_json = wanted.value
    # For a schema vLLM would take the enforcer, which fails on `additionalProperties: false`.
    request.guided_decoding_backend = backend
    if ours and request.stream:  # otherwise an error still comes in time
        await for_server(ours._replace(tokenizer=await engine.get_tokenizer(None)))


def _call_for(backend: str, wanted: Constraint) -> GuideCall:
    return GuideCall(backend, guide_arguments(backend, *wanted[1:])[-1], None)


async def backend_of(request: Any, engine: Any) -> str:
    default = (await engine.get_decoding_config()).guided_decoding_backend
    return request.guided_decoding_backend or default


async def _compile(backend: str, wanted: Constraint, tokenizer: Any) -> Compiled:
    field, grammar = wanted.field, wanted.kind == "grammar"

    def run() -> bytes:
        _COMPILER.keep(field, "tokenizer", tokenizer)
        _COMPILER.call(field, _warm_up, backend, grammar, seconds=START_SECONDS)
        return _COMPILER.call(field, _build, guide_arguments(backend, *wanted[1:]))

    return Compiled(
        field, backend, grammar, await asyncio.wrap_future(_COMPILER.thread.submit(run))
    )


def _warm_up(backend: str, grammar: bool) -> None:
    """The first guide also compiles the backend's kernels, and indexes the tokenizer."""
    drift.prepare(backend, grammar)
    if KEPT.get(backend) is not KEPT["tokenizer"]:
        _build(guide_arguments(backend, "regex", f"{os.getpid()}"))  # unlikely to be cached on disk
        KEPT[backend] = KEPT["tokenizer"]


def _build(arguments: tuple[Any, ...]) -> bytes:
    from vllm.model_executor import guided_decoding

    stock = inspect.unwrap(guided_decoding.get_guided_decoding_logits_processor)
    return cloudpickle.dumps(
        asyncio.run(stock(*arguments, KEPT["tokenizer"], **guide_settings(stock)))
    )
