"""vLLM's layers, made the same way on every release."""

from __future__ import annotations

from typing import Any


def activation(name: str, quant_config: Any, width: int) -> Any:
    """Until 0.6.4, a quantised model's activation may have scales of its own."""
    from vllm.model_executor.layers.activation import get_act_fn

    scaled = hasattr(quant_config, "get_scaled_act_names")
    return get_act_fn(name, quant_config, width) if scaled else get_act_fn(name)


def is_plain_norm(norm: Any) -> bool:
    """Whether an RMS norm has one row of weights, and takes its variance over all of that row."""
    return norm.weight.dim() == 1 and not vars(norm).get("variance_size_override")
