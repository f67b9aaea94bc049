"""What the layer needs to know of vLLM's model registry."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def knows(architectures: Iterable[str]) -> bool:
    """Whether vLLM has a class for one of them, its own or a registered one."""
    from vllm.model_executor.models import ModelRegistry
    from vllm.plugins import load_general_plugins

    wanted = set(architectures)
    if wanted and wanted.isdisjoint(ModelRegistry.get_supported_archs()):
        load_general_plugins()  # vLLM itself loads them only once the config is made
    return not wanted.isdisjoint(ModelRegistry.get_supported_archs())


def text_architectures() -> dict[str, str]:
    """By module name, which is mostly the `model_type`: a text model of vLLM's own."""
    from vllm.model_executor.models import _GENERATION_MODELS

    return {module: name for name, (module, cls) in _GENERATION_MODELS.items() if name == cls}


def module_of(model_config: Any) -> str | None:
    """The module of vLLM's that holds the model's class, if one does.

    It is not imported: that can initialise CUDA, after which no worker can be forked.
    """
    from vllm.model_executor.models import _MODELS, _OOT_MODELS

    for name in model_config.hf_config.architectures:
        if name in _OOT_MODELS:
            package, _, module = _OOT_MODELS[name].__module__.rpartition(".")
            return module if package == "vllm.model_executor.models" else None
        if name in _MODELS:
            fused = (None, "fp8", "compressed-tensors", "gptq_marlin")
            apart = name == "MixtralForCausalLM" and model_config.quantization not in fused
            return "mixtral_quant" if apart else _MODELS[name][0]
    return None


def builds_torch_model(engine_config: Any) -> bool:
    """Whether vLLM builds the model itself. Two of its executors hand it to an SDK."""
    return engine_config.device_config.device_type not in ("neuron", "openvino")


@contextmanager
def pipelined(architectures: list[str]) -> Iterator[None]:
    """Have vLLM's config take these for architectures that support pipeline parallelism."""
    from vllm.config import _PP_SUPPORTED_MODELS as supported

    supported.extend(architectures)
    try:
        yield
    finally:
        del supported[len(supported) - len(architectures) :]
