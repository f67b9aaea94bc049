"""vLLM's model classes, made to compute what their configs say."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch


@patch(
    "registry.repairs",
    "vllm.model_executor.model_loader.loader._initialize_model",
    expect="(model_config, load_config, lora_config, cache_config, ...)",
    needs=Capability.PORTABLE_RUNTIME,
)
def repairs(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Honour what a class silently ignores: rope scaling, biases, an untied head and the like."""
    from vllm_hijack.models.limits import family_of
    from vllm_hijack.models.repairs import build_repaired

    from vllm.model_executor.model_loader.loader import _get_quantization_config

    def build() -> Any:
        return wrapped(*args, **kwargs)

    def repaired(
        model_config: Any, load_config: Any, lora_config: Any, cache_config: Any, *_: Any, **__: Any
    ) -> Any:
        if not (family := family_of(model_config)):
            return build()
        quant_config = _get_quantization_config(model_config, load_config)
        return build_repaired(build, family, model_config, cache_config, quant_config)

    return repaired(*args, **kwargs)


@patch(
    "registry.limits",
    "vllm.config.EngineConfig.__post_init__",
    expect="(self)",
    needs=Capability.PORTABLE_RUNTIME,
)
def limits(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Refuse by name a model's setting that its class would ignore and no repair covers."""
    from vllm_hijack.models.limits import check

    wrapped(*args, **kwargs)
    check(instance)


@patch(
    "registry.cohere_norm",
    "vllm.model_executor.models.commandr.layer_norm_func",
    how="replace",
    expect="bea5a4a11e57",
    needs=Capability.PORTABLE_RUNTIME,
)
def cohere_norm(original: Any) -> Any:
    """Run Cohere's norm uncompiled. `torch.compile` needs a C++ compiler, at the first request."""
    from torch.nn.functional import layer_norm

    def norm(x: Any, weight: Any, eps: float) -> Any:
        return (layer_norm(x.float(), x.shape[-1:], eps=eps) * weight).to(x.dtype)

    return norm
