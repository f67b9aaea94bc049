"""Sliding windows as a mask in each layer, where vLLM has one window for the whole model."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch
from vllm_hijack.compat import configs


@patch(
    "attention.no_model_window",
    "vllm.config.ModelConfig.get_sliding_window",
    expect="(self)",
    needs=Capability.PORTABLE_RUNTIME,
    required=True,
)
def no_model_window(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Keep every block of a windowed model. Its full layers and the prefix cache need them."""


@patch(
    "attention.layer_windows",
    "vllm.model_executor.model_loader.get_model",
    expect=("(*, model_config, ...)", "(*, vllm_config)"),
    needs=Capability.PORTABLE_RUNTIME,
    required=True,
)
def layer_windows(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Give each attention layer the window that transformers gives it."""
    from vllm_hijack.models.windows import set_windows

    model = wrapped(*args, **kwargs)
    set_windows(model, configs.given_to(wrapped, args, kwargs).model_config.hf_text_config)
    return model


@patch(
    "attention.gemma2_context",
    "vllm.transformers_utils.config.get_config",
    expect="(model, trust_remote_code, ...)",
    needs=Capability.PORTABLE_RUNTIME,
)
def gemma2_context(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Give Gemma 2 its whole context. vLLM cuts it to the window of its alternate layers."""
    from vllm_hijack.models.windows import hide_from_vllm

    return hide_from_vllm(wrapped(*args, **kwargs))
