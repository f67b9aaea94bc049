"""Refuse at start-up, by name, what the profile's capabilities and limits rule out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.profile import Profile
from vllm_hijack.runtime import adapters

# By the config key that turns such layers on.
_LAYERS = {
    "mamba_d_state": Capability.STATE_SPACE,
    "blocksparse_block_size": Capability.BLOCK_SPARSE,
}


def check(config: Any, profile: Profile) -> None:
    """Raise UnsupportedError unless the profile can run an engine with this config."""
    refusals = [
        f"{setting} needs the capability {capability.name} ({capability.description})"
        for capability, setting in _demands(config)
        if not profile.supports(capability)
    ]
    for model in _models(config):
        dtype = str(model.dtype).removeprefix("torch.")
        if dtype not in profile.limits.dtypes:
            refusals.append(f"dtype={dtype} is not among its dtypes {profile.limits.dtypes}")
    chunk, block = config.scheduler_config.max_num_batched_tokens, config.cache_config.block_size
    both = (
        config.scheduler_config.chunked_prefill_enabled
        and config.cache_config.enable_prefix_caching
    )
    if both and chunk % block:  # vLLM says so only in the first step
        raise UnsupportedError(
            f"Prefix caching with chunked prefill needs max_num_batched_tokens ({chunk}) to be a "
            f"multiple of block_size ({block})."
        )
    if refusals:
        raise UnsupportedError(
            f"The profile {profile.name} can't run this engine: {'; '.join(refusals)}. Go without "
            "that, or choose a profile that has it (`vllm-hijack profiles`)."
        )


def check_request(engine: Any, params: Any, lora_request: Any, profile: Profile) -> None:
    """Raise UnsupportedError if this engine can't run the request."""
    if getattr(params, "best_of", 1) > 1:
        several = "n or best_of above 1, as in beam search,"
        if engine.speculative_config:
            raise UnsupportedError(f"{several} can't be speculated on. Send separate requests.")
        if not profile.supports(Capability.SWAP):
            raise UnsupportedError(
                f"{several} is preempted by swap, which the profile {profile.name} lacks. Send "
                "separate requests."
            )
    if lora_request and engine.speculative_config:
        raise UnsupportedError(
            "vLLM's speculation would score this request without its LoRA adapter. Start the "
            "engine without speculative_model."
        )
    if lora_request and os.path.isdir(lora_request.lora_path):
        adapters.read_config(lora_request.lora_path)


def _models(config: Any) -> list[Any]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [config.model_config, *([draft] if draft and draft is not config.model_config else [])]


def _demands(config: Any) -> Iterator[tuple[Capability, str]]:
    """Each capability that the config calls for, with the setting that does."""
    cache, scheduler, parallel = (
        config.cache_config,
        config.scheduler_config,
        config.parallel_config,
    )
    tracing = config.observability_config
    for wanted, capability, setting in (
        (cache.enable_prefix_caching, Capability.PREFIX_CACHING, "enable_prefix_caching"),
        (scheduler.chunked_prefill_enabled, Capability.CHUNKED_PREFILL, "enable_chunked_prefill"),
        (scheduler.preemption_mode == "swap", Capability.SWAP, "preemption_mode='swap'"),
        (config.speculative_config, Capability.SPECULATION, "speculative_model"),
        (scheduler.is_multi_step, Capability.MULTI_STEP, "num_scheduler_steps"),
        (config.lora_config, Capability.LORA, "enable_lora"),
        (config.prompt_adapter_config, Capability.PROMPT_ADAPTERS, "enable_prompt_adapter"),
        (parallel.tensor_parallel_size > 1, Capability.TENSOR_PARALLEL, "tensor_parallel_size"),
        (
            parallel.pipeline_parallel_size > 1,
            Capability.PIPELINE_PARALLEL,
            "pipeline_parallel_size",
        ),
        (parallel.use_ray, Capability.RAY, "distributed_executor_backend='ray'"),
        (
            cache.cache_dtype != "auto",
            Capability.FP8_KV_CACHE,
            f"kv_cache_dtype={cache.cache_dtype}",
        ),
        (cache.cpu_offload_gb, Capability.CPU_OFFLOAD, "cpu_offload_gb"),
        (
            tracing and tracing.collect_model_forward_time,
            Capability.FORWARD_TIMING,
            "collect_detailed_traces='model'",
        ),
    ):
        if wanted:
            yield capability, setting
    for model in _models(config):
        if model.quantization:
            yield Capability.QUANTIZATION, f"quantization={model.quantization}"
        for key, capability in _LAYERS.items():
            if getattr(model.hf_text_config, key, None):
                names = getattr(model.hf_config, "architectures", None) or [model.model]
                yield capability, names[0]
