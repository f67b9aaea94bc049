"""Answers to vLLM's questions about the cache, which it would guess from the config's keys."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from vllm_hijack.core.facts import facts_of


class Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None


def sizes_of(model_config: Any) -> Sizes | None:
    """None for a model that is not on the backend."""
    if not (plan := facts_of(model_config).backend):
        return None
    if plan.paged:
        first, windows = plan.layers[0], {layer.window for layer in plan.layers}
        window = first.window if len(windows) == 1 else None
        return Sizes(len(plan.layers), first.heads, first.kv_heads, plan.head_size, window)
    # No such cache is allocated. The estimate makes the scheduler leave room for the model's.
    count = partial(_count, model_config.hf_text_config)
    heads = count("num_attention_heads", 1)
    size = count("head_dim", count("hidden_size", 4096) // heads)
    return Sizes(count("num_hidden_layers", 1), heads, count("num_key_value_heads", heads), size)


def _count(config: Any, key: str, default: int) -> int:
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value > 0 else default
