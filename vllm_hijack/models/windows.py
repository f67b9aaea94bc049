"""Sliding windows, layer by layer."""

from __future__ import annotations

import inspect
import re
from typing import Any

from vllm_hijack import families
from vllm_hijack.core.facts import facts_of


def hide_from_vllm(config: Any) -> None:
    """Rename the window, as later vLLM does, where seeing it vLLM would cut the context."""
    text = getattr(config, "text_config", config)
    if families.by_type(text.model_type).hides_window and text.sliding_window:
        text.interleaved_sliding_window, text.sliding_window = text.sliding_window, None


def window_of(config: Any, layer: int) -> int | None:
    """How many tokens that layer sees, or None for all of them."""
    window = getattr(config, "interleaved_sliding_window", None) or _declared_window(config)
    if kinds := getattr(config, "layer_types", None):
        slides = kinds[layer] == "sliding_attention"
    else:
        rule = families.by_type(config.model_type).slides
        slides = rule is None or rule(config, layer)
    return window if slides else None


def set_windows(model: Any, model_config: Any) -> None:
    """Give each attention layer its window, unless the model's class gave it one."""
    from vllm.attention import Attention

    if hasattr(model, "spec_for"):  # a native class, whose layers without one are to have none
        return
    if plan := facts_of(model_config).backend:  # the backend read them from the masks
        for index, layer in enumerate(plan.layers):
            model.attention[index].impl.sliding_window = layer.window
        return
    for name, module in model.named_modules():
        if isinstance(module, Attention) and module.impl.sliding_window is None:
            module.impl.sliding_window = window_of(model_config.hf_text_config, layer_index(name))


def layer_index(name: str) -> int:
    """The layer that a module belongs to. Names count from the first pipeline stage on all."""
    found = re.search(r"\b\d+\b", name)
    return int(found[0]) if found else 0


def _declared_window(config: Any) -> int | None:
    kind = type(config)
    # A key that transformers' own class doesn't declare is a leftover, which its model ignores.
    if kind.__module__.startswith("transformers.models.") and (
        "sliding_window" not in inspect.signature(kind.__init__).parameters
    ):
        return None
    if not getattr(config, "use_sliding_window", True):
        return None
    return getattr(config, "sliding_window", None) or None
