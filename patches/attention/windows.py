"""Sliding windows as a mask in each layer, where vLLM has one window for the whole model."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.core.facts import facts_of
from vllm_hijack.startup import stages
from vllm_hijack_patches.startup import within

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


@around(
    "attention.gpu_windows",
    _TARGET,
    needs=Capability.GPU_ATTENTION,
    requires="registry.choose",
    outside="config.native_windows",
)
def gpu_windows(original: Any, self: Any) -> Any:
    """Give each layer its own window on a GPU, where vLLM's one for all would be wrong.

    Gemma 2 can then have a `max_model_len` past its window, and so can any model that is given
    `disable_sliding_window`.
    """
    return None if facts_of(self).own_windows else original(self)


within(
    gpu_windows,
    stages.make_model_config,
    stages.choose_context,
    stages.check_engine,
    stages.load_model,
    stages.build_model,
)
