"""Make a stream add up to the unstreamed reply, and let both be written for any request."""

from __future__ import annotations

import inspect
import json
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

# What vLLM writes for minus infinity everywhere but in `prompt_logprobs`. JSON has no such number.
_LEAST = -9999.0


def completion(
    original: Any, self: Any, final_res_batch: Any, request: Any, *a: Any, **k: Any
) -> Any:
    _settle_max_tokens(request, self.max_model_len)
    return original(self, [_tidied(result) for result in final_res_batch], request, *a, **k)


def chat(original: Any, self: Any, request: Any, result_generator: Any, *a: Any, **k: Any) -> Any:
    return original(self, request, (_tidied(result) async for result in result_generator), *a, **k)


def _settle_max_tokens(request: Any, most: int) -> None:
    """The engine has run by now, and vLLM only asserts that there is a number."""
    if request.max_tokens is None:
        request.max_tokens = most


def _tidied(result: Any) -> Any:
    result.outputs.sort(key=lambda output: output.index)  # as a stream has them
    for index, output in enumerate(result.outputs):  # `best_of` leaves gaps
        output.index = index
    for entries in filter(None, result.prompt_logprobs or ()):
        for entry in entries.values():
            entry.logprob = max(entry.logprob, _LEAST)
    return result


def completion_stream(
    original: Any, self: Any, request: Any, result_generator: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[str, None]:
    _settle_max_tokens(request, self.max_model_len)
    stream = _Stream(request)
    given = inspect.signature(original).bind(self, request, result_generator, *args, **kwargs)
    echoes: dict[int, tuple[Any, ...]] = {}

    async def results() -> AsyncGenerator[Any, None]:
        async for index, result in result_generator:
            if stream.has_news(index, result):
                if request.echo:
                    if index not in echoes:  # only a prompt's first result has it
                        echoes[index] = _echo(result, request, index, given.arguments["tokenizer"])
                    result.prompt, result.prompt_token_ids, result.prompt_logprobs = echoes[index]
                    if result.finished:
                        del echoes[index]
                yield index, result

    return stream.corrected(original(self, request, results(), *args, **kwargs))


def chat_stream(
    original: Any, self: Any, request: Any, result_generator: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[str, None]:
    stream = _Stream(request)
    results = (result async for result in result_generator if stream.has_news(0, result))
    return stream.corrected(original(self, request, results, *args, **kwargs))


def _echo(result: Any, request: Any, index: int, tokenizer: Any) -> tuple[Any, ...]:
    """A prompt's text, ids and log-probabilities. The engine is given only the ids."""
    given = request.prompt if isinstance(request.prompt, str) else request.prompt[index]
    text = given if isinstance(given, str) else tokenizer.decode(result.prompt_token_ids)
    return text, result.prompt_token_ids, result.prompt_logprobs or []


class _Stream:
    """Counts what passes. vLLM's last `usage` is that of one choice, and its offsets drift."""

    def __init__(self, request: Any) -> None:
        self._has_offsets = hasattr(request, "prompt") and request.logprobs is not None
        options = request.stream_options
        if options and "continuous_usage_stats" not in options.model_fields_set:
            options.continuous_usage_stats = False  # clients add up each `usage` that they get
        self._ended: set[tuple[int, int]] = set()
        self._prompt_tokens: dict[int, int] = {}
        self._tokens = 0
        self._offsets: Counter[int] = Counter()

    def has_news(self, prompt: int, result: Any) -> bool:
        """Leave the result only the samples that have something to say."""
        if result.prompt_token_ids is not None:
            self._prompt_tokens[prompt] = len(result.prompt_token_ids)
            self._prompt_tokens[prompt] += len(result.encoder_prompt_token_ids or ())
        result.outputs = [
            output
            for output in result.outputs
            if (output.token_ids or output.finish_reason)
            if (prompt, output.index) not in self._ended
        ]
        self._ended.update((prompt, o.index) for o in result.outputs if o.finish_reason)
        self._tokens += sum(len(output.token_ids) for output in result.outputs)
        return bool(result.outputs)

    async def corrected(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        try:
            async for event in events:
                if '"choices":[]' in event or (self._has_offsets and '"text_offset":' in event):
                    event = self._corrected(json.loads(event.removeprefix("data: ")))
                yield event
        finally:
            await events.aclose()

    def _corrected(self, chunk: dict[str, Any]) -> str:
        for choice in chunk["choices"]:
            logprobs = choice["logprobs"]
            for place, token in enumerate(logprobs["tokens"]):
                logprobs["text_offset"][place] = self._offsets[choice["index"]]
                self._offsets[choice["index"]] += len(token)
        if not chunk["choices"]:
            read, written = sum(self._prompt_tokens.values()), self._tokens
            totals = {"prompt_tokens": read, "completion_tokens": written}
            chunk["usage"].update(totals, total_tokens=read + written)
        return f"data: {json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"


async def once_accepted(original: Any, self: Any, request: Any, raw_request: Any = None) -> Any:
    """Only the engine can check an adapter, an image or a priority, so a stream's 200 waits."""
    from vllm.entrypoints.openai.protocol import ErrorResponse

    reply = await original(self, request, raw_request)
    plain = self._is_model_supported(request.model) and not self.model_config.is_multimodal_model
    if (plain and not getattr(request, "priority", 0)) or not isinstance(reply, AsyncGenerator):
        return reply
    first = await reply.__anext__()
    if first.startswith('data: {"error"'):
        await reply.aclose()
        return ErrorResponse(**json.loads(first.removeprefix("data: "))["error"])
    return _after(first, reply)


async def _after(first: str, rest: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    try:
        yield first
        async for event in rest:
            yield event
    finally:
        await rest.aclose()
