"""Answers to vLLM's questions about the cache, which it would guess from the config's keys."""

from __future__ import annotations

from typing import Any

from vllm_hijack.models.backend.plan import Plan


def answer(question: str, plan: Plan, config: Any) -> Any:
    """What the method of `ModelConfig` with that name returns."""
    if plan.paged:
        layers, size = len(plan.layers), plan.head_size
        heads, kv_heads = plan.layers[0].heads, plan.layers[0].kv_heads
    else:
        # No such cache is allocated. The estimate makes the scheduler leave room for the model's.
        layers = _count(config, "num_hidden_layers", 1)
        heads = _count(config, "num_attention_heads", 1)
        kv_heads = _count(config, "num_key_value_heads", heads)
        size = _count(config, "head_dim", _count(config, "hidden_size", 4096) // heads)
    windows = {layer.window for layer in plan.layers}
    return {
        "get_num_layers": layers,
        "get_num_attention_layers": layers,
        "get_num_attention_heads": heads,
        "get_num_kv_heads": kv_heads,
        "get_head_size": size,
        "get_hf_config_sliding_window": windows.pop() if len(windows) == 1 else None,
        # vLLM tells such a model which requests a step holds, and which have ended.
        "contains_seqlen_agnostic_layers": not plan.paged,
    }[question]


def _count(config: Any, key: str, default: int) -> int:
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value > 0 else default
