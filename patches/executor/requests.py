"""Requests that vLLM accepts and then can't run."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch


@patch(
    "executor.prompt_logprobs",
    "vllm.worker.model_runner.ModelInputForGPUBuilder.add_seq_group",
    how="decorate",
    expect="(self, seq_group_metadata)",
    needs=(Capability.PORTABLE_RUNTIME, Capability.PREFIX_CACHING),
)
def prompt_logprobs(original: Any) -> Any:
    """Compute the whole prompt for `prompt_logprobs`: a cached prefix has no logits to give."""

    def add_seq_group(self: Any, seq_group_metadata: Any) -> None:
        group = seq_group_metadata
        if getattr(group.sampling_params, "prompt_logprobs", None) is not None:
            group.computed_block_nums = []
        original(self, group)

    return add_seq_group


@patch(
    "executor.fail_queued",
    "vllm.engine.async_llm_engine.RequestTracker.propagate_exception",
    expect="(self, exc, request_id)",
)
def fail_queued(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """When the async engine dies, fail the requests still in its queue too. They would hang."""
    if (args[1] if len(args) > 1 else kwargs.get("request_id")) is None:
        instance.get_new_and_aborted_requests()
    wrapped(*args, **kwargs)


@patch(
    "executor.parallel_samples",
    (
        "vllm.sequence.ParallelSampleSequenceGroup.add_request",
        "vllm.sequence.ParallelSampleSequenceGroup.maybe_assemble_group",
        "vllm.engine.llm_engine.LLMEngine.abort_request",
    ),
    how="decorate",
    expect=("(request_id, engine, params, **kwargs)", "(self, seq_group)", "(self, request_id)"),
    releases="0.6.4",
)
def parallel_samples(original: Any) -> Any:
    """Keep the samples of a request with `n > 1` together, where each is a request of its own.

    In vLLM an abort misses them, a stream ends with the first of them, a seed makes them all
    alike, and their memory is never freed.
    """
    from vllm_hijack.runtime import samples

    method = getattr(samples, original.__name__)
    return lambda *args, **kwargs: method(original, *args, **kwargs)
