"""Imports of vLLM's model classes."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch
from vllm_hijack.compat.targets import SINCE_063

_REGISTRY = "vllm.model_executor.models.registry"


@patch(
    "registry.old_names",
    {
        "0.6.2": "vllm.model_executor.models.ModelRegistry._try_load_model_cls",
        "0.6.3": f"{_REGISTRY}._LazyRegisteredModel.load_model_cls",
    },
    expect=("(model_arch)", "(self)"),
)
def old_names(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Let LLaVA, Qwen2-VL and their kin import names that newer transformers has dropped."""
    from vllm_hijack.models.imports import with_old_names

    return with_old_names(lambda: wrapped(*args, **kwargs))


@patch(
    "registry.inspect_here",
    f"{_REGISTRY}._run_in_subprocess",
    expect="(fn)",
    releases=SINCE_063,
    needs=Capability.PORTABLE_RUNTIME,
)
def inspect_here(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Inspect a class in this process. vLLM starts another, for seconds, to keep CUDA forkable."""
    return (args[0] if args else kwargs["fn"])()
