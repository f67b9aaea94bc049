"""The config normaliser: complete a built config as vLLM's classes read it, in memory only."""

from __future__ import annotations

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_hijack import families
from vllm_hijack.checkpoint import rope
from vllm_hijack.families.family import default


def normalise(config: Any, arguments: dict[str, Any]) -> None:
    """Fix `config` in place, with the language model's config inside it.

    `arguments` may hold the engine's rope settings, which vLLM sets on the outer config alone.
    """
    overrides = {
        key: arguments[key] for key in filter(arguments.get, ("rope_scaling", "rope_theta"))
    }
    text: Any = getattr(config, "text_config", None)
    if name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(getattr(text, "model_type", None)):
        default(text, "architectures", [name])
    for part in (own for own in (text, config) if hasattr(own, "model_type")):
        family = families.by_type(part.model_type)
        rope.normalise(part, overrides)
        if getattr(part, "head_dim", 0) is None:
            part.head_dim = part.hidden_size // part.num_attention_heads
        if family.ungrouped and hasattr(part, "num_key_value_heads"):
            part.num_key_value_heads = part.num_attention_heads
        if family.normalise:
            family.normalise(part)
