"""What the Transformers backend needs of vLLM's config, cache and loader."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch

_QUESTIONS = (
    "get_head_size",
    "get_hf_config_sliding_window",
    "get_num_attention_heads",
    "get_num_attention_layers",
    "get_num_kv_heads",
    "get_num_layers",
)


@patch(
    "registry.backend_cache",
    [
        *(f"vllm.config.ModelConfig.{name}" for name in _QUESTIONS),
        {"0.6.2": "vllm.config.ModelConfig.contains_seqlen_agnostic_layers", "0.6.3": ""},
    ],
    expect=("(self)", "(self, parallel_config)"),
)
def backend_cache(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Shape the cache by what a model on the Transformers backend computes, not by config keys."""
    from vllm_hijack.models.backend.plan import plan_of
    from vllm_hijack.models.backend.sizes import answer

    if plan := plan_of(instance.hf_config):
        return answer(wrapped.__name__, plan, instance.hf_text_config)
    return wrapped(*args, **kwargs)


@patch(
    "registry.own_cache_room",
    "vllm.worker.cache_engine.CacheEngine._allocate_kv_cache",
    expect="(self, num_blocks, device)",
)
def own_cache_room(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Leave the paged cache's memory to a model that keeps its own cache."""
    from vllm_hijack.models.backend.plan import plan_of

    plan = plan_of(instance.model_config.hf_config)
    if plan and not plan.paged:
        instance.num_attention_layers = 0
    return wrapped(*args, **kwargs)


@patch(
    "registry.streamed_weights",
    "vllm.model_executor.model_loader.weight_utils.safetensors_weights_iterator",
    how="replace",
    expect="956675da4e00",
)
def streamed_weights(original: Any) -> Any:
    """Let go of a file's pages as it is read. Mapped whole, it is a second copy of the weights."""
    from tqdm import tqdm

    from vllm_hijack.models.backend.files import read

    def safetensors_weights_iterator(hf_weights_files: list[str]) -> Any:
        from torch import distributed

        quiet = distributed.is_initialized() and distributed.get_rank() > 0
        for path in tqdm(hf_weights_files, "Loading safetensors checkpoint shards", disable=quiet):
            yield from read(path)

    return safetensors_weights_iterator
