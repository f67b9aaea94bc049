"""A request can't end the engine in a step, or keep the others waiting."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.isolation import failures, turns

_INIT = "vllm.engine.llm_engine.LLMEngine.__init__"
_EXECUTOR = "vllm.executor.gpu_executor.GPUExecutor"
_SCHEDULER = "vllm.core.scheduler.Scheduler"

fail_alone = around(
    "requests.fail_alone",
    f"{_EXECUTOR}.execute_model",
    how="decorate",
    reason="When a step raises, fail only the requests that cause it. In vLLM the engine dies.",
)(failures.execute_model)
fail_alone.also(f"{_EXECUTOR}Async.execute_model_async")(failures.execute_model_async)
fail_alone.also(_INIT)(failures.watch)

sit_out = around(
    "requests.sit_out",
    f"{_SCHEDULER}._schedule",
    how="decorate",
    outside="requests.fail_alone",
    reason="Run the other requests while the mask of one's guided decoding is being made.",
)(turns.schedule)
sit_out.also(f"{_SCHEDULER}.add_seq_group")(turns.add_seq_group)
sit_out.also(_INIT)(turns.install)


@around(
    "requests.take_turns",
    "vllm.worker.model_runner.ModelInputForGPUBuilder._compute_lora_input",
    how="decorate",
    needs=Capability.PORTABLE_RUNTIME,
    requires="requests.sit_out",
)
def take_turns(
    original: Any, self: Any, inter_data: Any, seq_idx: int, seq_group_metadata: Any
) -> None:
    """Share the engine's time between the server's light requests and its heavy ones.

    A heavy prompt is computed in chunks, even with an adapter. In vLLM a request waits for all the
    prompts that came before it.
    """
    original(self, inter_data, seq_idx, seq_group_metadata)
    group = seq_group_metadata
    # vLLM, which never chunks with adapters, counts a row of logits for a chunk that has none.
    if self.enable_lora and not group.do_sample and group.sampling_params.prompt_logprobs is None:
        inter_data.lora_prompt_mapping.pop()


@around("requests.last_block", f"{_SCHEDULER}._can_append_slots", how="decorate")
def last_block(original: Any, self: Any, seq_group: Any, *args: Any, **kwargs: Any) -> bool:
    """Finish a chunked prompt that fills the whole cache. vLLM starts it over for ever."""
    if original(self, seq_group, *args, **kwargs):
        return True
    fills = seq_group.seqs[0].n_blocks >= self.block_manager.num_total_gpu_blocks
    return fills and seq_group.is_prefill() and not self.scheduler_config.num_lookahead_slots
