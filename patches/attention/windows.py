"""Sliding windows as a mask in each layer, where vLLM has one window for the whole model."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.core.facts import facts_of

_TARGET = "vllm.config.ModelConfig.get_sliding_window"


@around(
    "attention.no_model_window",
    _TARGET,
    how="replace",
    expect=("(self)", "fb99f4266c2f"),
    needs=Capability.PORTABLE_RUNTIME,
    requires="attention.layer_windows",
    required=True,
)
def no_model_window(original: Any, self: Any) -> None:
    """Keep every block of a windowed model. Its full layers and the prefix cache need them."""


@around("config.native_windows", _TARGET, requires=("registry.choose", "registry.resolve"))
def native_windows(original: Any, self: Any) -> Any:
    """Keep every block for a native class. Its layers have their own windows, on a GPU too."""
    return None if facts_of(self).is_native else original(self)
