"""One request can't hurt another."""

from __future__ import annotations

import inspect
from typing import Any

from vllm_hijack import patch
from vllm_hijack.compat import configs, requests
from vllm_hijack.compat.targets import ENGINE_CONFIG_MADE, SINCE_063

_ENGINE = "vllm.engine.llm_engine.LLMEngine"
_SERVING = "vllm.entrypoints.openai.serving_engine.OpenAIServing"


def _by_name(wrapped: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(wrapped).bind(*args, **kwargs).arguments)


@patch(
    "serving.arrival",
    (
        ENGINE_CONFIG_MADE,
        f"{_ENGINE}._add_processed_request",
        f"{_SERVING}._log_inputs",
        f"{_SERVING}._normalize_prompt_tokens_to_input",
    ),
    expect=(
        "(self)",
        "(self, request_id, processed_inputs, params, arrival_time, lora_request, ...)",
        "(self, request_id, inputs, params, lora_request, ...)",
        "(self, request, tokenizer, prompt_ids, ...)",
    ),
)
def arrival(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuse on arrival a request that would hang or end the engine.

    The server checks as well as the engine, since a stream has said 200 by the time that does.
    """
    from vllm_hijack.runtime import arrival

    given = _by_name(wrapped, args, kwargs)
    if not given:  # the engine's config, which may yet be refused
        wrapped()
        if configs.is_whole(instance):
            instance.model_config.hijack_limits = arrival.Limits.of(instance)
        return None
    if "prompt_ids" in given:  # the tokenizer is about to decode them
        arrival.check_ids("The prompt", given["prompt_ids"], 2**31)
    elif given["params"] is not None:
        ids = requests.token_ids(given.get("processed_inputs") or given["inputs"])
        arrival.check(instance.model_config, ids, given["params"], given["lora_request"])
    return wrapped(*args, **kwargs)


@patch(
    "serving.text_length",
    f"{_SERVING}._normalize_prompt_text_to_input",
    expect="(self, request, tokenizer, prompt, ...)",
)
def text_length(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuse a vast prompt before it is tokenized, which would stall every other request."""
    from vllm_hijack.runtime.serving.body import check_text

    check_text(_by_name(wrapped, args, kwargs)["prompt"], instance.max_model_len)
    return wrapped(*args, **kwargs)


@patch(
    "serving.whole_batch",
    "vllm.entrypoints.llm.LLM._validate_and_add_requests",
    expect=("(self, inputs, ...)", "(self, prompts, ...)"),
)
def whole_batch(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """If a prompt is refused, withdraw those before it. They would join the next call's results."""
    first = instance.request_counter.counter
    try:
        wrapped(*args, **kwargs)
    except BaseException:
        instance.llm_engine.abort_request(
            list(map(str, range(first, instance.request_counter.counter)))
        )
        raise


@patch(
    "serving.guard_processors",
    (
        f"{_ENGINE}._create_sequence_group_with_sampling",
        "vllm.engine.output_processor.stop_checker.StopChecker.maybe_stop_sequence",
        "vllm.engine.async_llm_engine.AsyncLLMEngine.generate",
        "vllm.engine.multiprocessing.client.MQLLMEngineClient.generate",
    ),
    how="decorate",
    expect=(
        "(self, request_id, seq, ...)",
        "(self, seq, new_char_count, sampling_params, ...)",
        "async (self, inputs, sampling_params, ...)",
        "async (self, prompt, sampling_params, ...)",
        "(self, inputs, sampling_params, ...)",
        "(self, prompt, sampling_params, ...)",
    ),
)
def guard_processors(original: Any) -> Any:
    """Fail only the request whose logits processor raises. In vLLM the engine dies."""
    from vllm_hijack.runtime.serving import guard

    def create_group(self: Any, request_id: str, seq: Any, *args: Any, **kwargs: Any) -> Any:
        group = original(self, request_id, seq, *args, **kwargs)
        params = group.sampling_params
        # Where another process samples, the engine would never hear of the failure.
        local = self.parallel_config.pipeline_parallel_size == 1
        if params.logits_processors and local and not self.scheduler_config.send_delta_data:
            params.logits_processors = [guard.Guard(params.logits_processors, seq.eos_token_id)]
        return group

    def maybe_stop(
        self: Any, seq: Any, new_char_count: int, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not guard.stop_if_failed(seq, new_char_count, sampling_params):
            original(self, seq, new_char_count, sampling_params, *args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        return guard.raising_failures(original(*args, **kwargs))

    by_name = {"maybe_stop_sequence": maybe_stop, "generate": generate}
    return by_name.get(original.__name__, create_group)


@patch(
    "serving.best_of",
    (
        "vllm.sampling_params.SamplingParams.clone",
        "vllm.engine.multiprocessing.client.MQLLMEngineClient._process_request",
    ),
    how="decorate",
    expect=("(self)", "async (self, prompt, params, ...)"),
    releases=SINCE_063,
)
def best_of(original: Any) -> Any:
    """Return `n` results of `best_of`. A copy or a pickle of the settings forgets `n`."""

    def clone(self: Any) -> Any:
        copy = original(self)
        copy._real_n = self._real_n
        return copy

    async def process(self: Any, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        results, n = original(self, prompt, params, *args, **kwargs), getattr(params, "_real_n", 0)
        try:
            async for result in results:
                if n:
                    del result.outputs[n:]  # the best come first
                yield result
        finally:
            await results.aclose()

    return clone if original.__name__ == "clone" else process
