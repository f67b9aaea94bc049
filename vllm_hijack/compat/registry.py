"""What vllm_hijack needs to know of vLLM's model registry."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PACKAGE = "vllm.model_executor.models"


class Unregistered(list[str]):
    """The `architectures` of a config whose class doesn't come from the registry.

    From 0.6.3 the registry is asked about this very list, and raises for a name that it lacks.
    """


def traits_of_unregistered() -> Any:
    """The registry's record for a text model. Its route refuses what it can't do."""
    from vllm.model_executor.models.registry import _ModelInfo

    held = ("is_text_generation_model", "supports_pp")
    return _ModelInfo(**{name: name in held for name in _ModelInfo.__dataclass_fields__})


def knows(architectures: Iterable[str]) -> bool:
    """Whether vLLM has a class for one of them, its own or a registered one."""
    from vllm.model_executor.models import ModelRegistry
    from vllm.plugins import load_general_plugins

    wanted = set(architectures)
    if wanted and wanted.isdisjoint(ModelRegistry.get_supported_archs()):
        load_general_plugins()  # vLLM itself loads them only once the config is made
    return not wanted.isdisjoint(ModelRegistry.get_supported_archs())


def pools(architecture: str) -> bool:
    """Whether vLLM has a class of its own that can pool for it."""
    from vllm.model_executor import models

    return architecture in getattr(models, "registry", models)._EMBEDDING_MODELS


def is_someone_elses(architectures: list[str]) -> bool:
    """Whether a plugin or the program has registered a class for one of them."""
    paths = map(_module_path, architectures) if knows(architectures) else ()
    return any(path and not path.startswith(_PACKAGE) for path in paths)


def text_architectures() -> dict[str, str]:
    """By module name, which is mostly the `model_type`: a text model of vLLM's own."""
    from vllm.model_executor import models

    table = getattr(models, "_GENERATION_MODELS", None) or models.registry._TEXT_GENERATION_MODELS
    # BART and its kin joined this table in 0.6.3, but a model_type doesn't say that it is whole.
    own = {module: name for name, (module, cls) in table.items() if name == cls}
    return {module: name for module, name in own.items() if module not in ("bart", "florence2")}


def module_of(model_config: Any) -> str | None:
    """The module of vLLM's that holds the model's class, if one does.

    It is not imported: that can initialise CUDA, after which no worker can be forked.
    """
    for name in model_config.hf_config.architectures:
        if path := _module_path(name):
            package, _, module = path.rpartition(".")
            fused = (None, "fp8", "compressed-tensors", "gptq_marlin", *_since_063("awq_marlin"))
            if module == "mixtral" and model_config.quantization not in fused:
                module = "mixtral_quant"
            return module if package == _PACKAGE else None
    return None


def takes_adapters(model_config: Any) -> bool:
    """Whether vLLM's own class for the model declares LoRA. Its source is read, not imported."""
    from vllm.model_executor import models

    source = Path(models.__file__).with_name(f"{module_of(model_config)}.py")
    return not source.is_file() or b"SupportsLoRA" in source.read_bytes()


def _module_path(architecture: str) -> str | None:
    from vllm.model_executor import models

    if hasattr(models, "registry"):
        entry = models.ModelRegistry.models.get(architecture)
        return entry and (getattr(entry, "module_name", None) or entry.model_cls.__module__)
    if architecture in models._OOT_MODELS:
        return models._OOT_MODELS[architecture].__module__
    own = models._MODELS.get(architecture)
    return own and f"{_PACKAGE}.{own[0]}"


def _since_063(*items: str) -> tuple[str, ...]:
    from vllm.model_executor import models

    return items if hasattr(models, "registry") else ()


def builds_torch_model(engine_config: Any) -> bool:
    """Whether vLLM builds the model itself. Two of its executors hand it to an SDK."""
    return engine_config.device_config.device_type not in ("neuron", "openvino")


@contextmanager
def pipelined(architectures: list[str]) -> Iterator[None]:
    """Have 0.6.2's config take these for architectures that support pipeline parallelism."""
    from vllm import config

    supported = getattr(config, "_PP_SUPPORTED_MODELS", [])
    supported.extend(architectures)
    try:
        yield
    finally:
        del supported[len(supported) - len(architectures) :]
