"""What the Transformers backend needs of vLLM's config, cache and loader."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around, patch
from vllm_hijack.core.facts import facts_of
from vllm_hijack.models.backend.sizes import sizes_of

_CONFIG = "vllm.config.ModelConfig"


@around("registry.backend_cache", f"{_CONFIG}.get_head_size", requires="registry.resolve")
def backend_cache(original: Any, self: Any) -> int:
    """Shape the cache by what a model on the Transformers backend computes, not by config keys."""
    return own.head_size if (own := sizes_of(self)) else original(self)


@backend_cache.also(f"{_CONFIG}.get_hf_config_sliding_window")
def window(original: Any, self: Any) -> int | None:
    return own.window if (own := sizes_of(self)) else original(self)


@backend_cache.also(f"{_CONFIG}.get_num_attention_heads")
def heads(original: Any, self: Any, parallel_config: Any) -> int:
    return own.heads if (own := sizes_of(self)) else original(self, parallel_config)


@backend_cache.also(f"{_CONFIG}.get_num_kv_heads")
def kv_heads(original: Any, self: Any, parallel_config: Any) -> int:
    return own.kv_heads if (own := sizes_of(self)) else original(self, parallel_config)


@backend_cache.also((f"{_CONFIG}.get_num_layers", f"{_CONFIG}.get_num_attention_layers"))
def layers(original: Any, self: Any, parallel_config: Any) -> int:
    return own.layers if (own := sizes_of(self)) else original(self, parallel_config)


@backend_cache.also({"0.6.2": f"{_CONFIG}.contains_seqlen_agnostic_layers", "0.6.3": ""})
def keeps_own_cache(original: Any, self: Any, parallel_config: Any) -> bool:
    # vLLM tells such a model which requests a step holds, and which have ended.
    return not plan.paged if (plan := facts_of(self).backend) else original(self, parallel_config)


@around(
    "registry.own_cache_room",
    "vllm.worker.cache_engine.CacheEngine._allocate_kv_cache",
    requires="registry.resolve",
    outside="executor.lazy_cache",
)
def own_cache_room(original: Any, self: Any, num_blocks: int, device: str) -> Any:
    """Leave the paged cache's memory to a model that keeps its own cache."""
    if (plan := facts_of(self.model_config).backend) and not plan.paged:
        self.num_attention_layers = 0
    return original(self, num_blocks, device)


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
