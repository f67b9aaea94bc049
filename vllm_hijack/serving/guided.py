"""Build the guided decoding that a request asks for. vLLM's backends compile in another process."""

from __future__ import annotations

import asyncio
import inspect
import os
from typing import Any

import cloudpickle

from vllm_hijack.compat.requests import guide_arguments
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import drift
from vllm_hijack.serving.helper import KEPT, START_SECONDS, Helper
from vllm_hijack.serving.masks import Compiled
from vllm_hijack.serving.structured import backends, constraint, guidance
from vllm_hijack.serving.structured.constraint import Constraint

_COMPILER = Helper("compile")


async def for_server(*given: Any) -> guidance.Guide | Compiled | None:
    """Takes what vLLM's builder does. On 0.6.2 that is the whole request, and later its params."""
    *_, options, tokenizer = given
    if len(given) == 3:
        backend, wanted = given[0], constraint.of_request(options)
    else:
        backend, wanted = options.backend, constraint.of_options(options)
    if wanted is None:
        return None
    chosen = await asyncio.to_thread(backends.choose, backend, wanted, tokenizer)
    return await _compile(chosen, wanted, tokenizer) if isinstance(chosen, str) else chosen


def for_llm(original: Any, *given: Any) -> Any:
    """The same for `LLM.generate`, which compiles in the caller's process."""
    *_, options, tokenizer = given
    if (wanted := constraint.of_options(options)) is None:
        return None
    chosen = backends.choose(given[0] if len(given) == 3 else options.backend, wanted, tokenizer)
    if not isinstance(chosen, str):
        return chosen
    processor = original(*guide_arguments(chosen, *wanted[1:], local=True), tokenizer)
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
    request.response_format = None
    if wanted.field == "response_format":
        request.guided_json = wanted.value
    # For a schema vLLM would take the enforcer, which fails on `additionalProperties: false`.
    request.guided_decoding_backend = await backend_of(request, engine)
    if request.stream:  # otherwise an error still comes in time
        params = request.to_sampling_params(request.min_tokens or 1).guided_decoding
        await for_server(params, await engine.get_tokenizer(None))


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
    return cloudpickle.dumps(asyncio.run(stock(*arguments, KEPT["tokenizer"])))
