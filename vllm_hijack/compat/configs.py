"""vLLM's config objects, read the same way on every release."""

from __future__ import annotations

from typing import Any

_PARTS = ("model_config", "cache_config", "parallel_config", "scheduler_config", "device_config")


def is_whole(config: Any) -> bool:
    """Whether this is an engine's own config.

    From 0.6.4 the same class also holds a few parts alone, and a copy for a model within a model.
    """
    if any(getattr(config, part) is None for part in _PARTS):
        return False
    model = config.model_config
    # The copy is deep, and then gets another `hf_config`.
    return vars(model).setdefault("hijack_outermost", model.hf_config) is model.hf_config


def part(name: str, arguments: dict[str, Any]) -> Any:
    """A config such as `model_config` among a call's arguments, which 0.6.4 bundles into one."""
    return arguments[name] if name in arguments else getattr(arguments["vllm_config"], name)


def is_encoder_decoder(model_config: Any) -> bool:
    named = hasattr(type(model_config), "is_encoder_decoder")
    return model_config.is_encoder_decoder if named else model_config.is_encoder_decoder_model
