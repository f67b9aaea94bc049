"""Answers to vLLM's questions about the cache, which it would guess from the config's keys."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from vllm_hijack.core.facts import facts_of
from vllm_hijack.models.backend.plan import Plan

#: vLLM can't do without a paged cache, so a stage or a model that has no attention gets one too.
_LEAST = (1, 64)


class Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None


def stage_of(parallel_config: Any) -> int:
    return parallel_config.rank // parallel_config.tensor_parallel_size if parallel_config else 0


def caches_of(model_config: Any, parallel_config: Any) -> list[tuple[int, int]]:
    """The heads and the head size of each of a worker's caches, on the backend's paged path."""
    plan = facts_of(model_config).backend
    if not (plan and plan.paged):
        return []
    own = plan.in_stage(stage_of(parallel_config)).caches
    return list(own.values()) or [widest(plan)]


def widest(plan: Plan) -> tuple[int, int]:
    """The most heads and the largest head size in any stage."""
    heads, sizes = zip(*plan.caches.values() or [plan.cache_shape or _LEAST])
    return max(heads), max(sizes)


def sizes_of(model_config: Any, parallel_config: Any = None) -> Sizes | None:
    """None for a model that is not on the backend."""
    if not (plan := facts_of(model_config).backend):
        return None
    if caches := caches_of(model_config, parallel_config):
        windows = {layer.window for layer in plan.layers}
        kv_heads, size = widest(plan)
        heads = max((layer.heads for layer in plan.layers), default=1)
        return Sizes(
            len(caches), heads, kv_heads, size, windows.pop() if len(windows) == 1 else None
        )
    # No such cache is allocated. The estimate makes the scheduler leave room for the model's.
    count = partial(_count, model_config.hf_text_config)
    heads = count("num_attention_heads", 1)
    size = count("head_dim", count("hidden_size", 4096) // heads)
    return Sizes(count("num_hidden_layers", 1), heads, count("num_key_value_heads", heads), size)


def _count(config: Any, key: str, default: int) -> int:
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value > 0 else default
