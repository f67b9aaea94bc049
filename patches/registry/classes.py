"""Which class vLLM gets for a model, and what its own classes need in order to be imported."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_hijack import Capability, around, patch
from vllm_hijack.compat import registry

_MODELS = "vllm.model_executor.models"


@around("registry.resolve", "vllm.model_executor.model_loader.utils.get_model_architecture")
def resolve(original: Any, model_config: Any) -> tuple[type, str]:
    """Load an unknown architecture as a native class, by its `model_type`, or on transformers."""
    from vllm_hijack.models.resolve import route_of

    route = route_of(model_config)
    return (
        original(model_config) if route.kind == "vllm" else (route.model_class, route.architecture)
    )


@around(
    "registry.traits",
    f"{_MODELS}.registry._ModelRegistry.inspect_model_cls",
    since="0.6.3",
    requires="registry.choose",
)
def traits(original: Any, self: Any, architectures: Any) -> Any:
    """Answer the config's questions about a model that takes another route than the registry."""
    if isinstance(architectures, registry.Unregistered):
        return registry.traits_of_unregistered(architectures)
    return original(self, architectures)


@around(
    "registry.old_names",
    {
        "0.6.2": f"{_MODELS}.ModelRegistry._try_load_model_cls",
        "0.6.3": f"{_MODELS}.registry._LazyRegisteredModel.load_model_cls",
    },
    expect=("(model_arch)", "(self)"),
)
def old_names(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Let LLaVA, Qwen2-VL and their kin import names that newer transformers has dropped."""
    from vllm_hijack.models.imports import with_old_names

    return with_old_names(partial(original, *args, **kwargs))


@around(
    "registry.fast_images",
    f"{_MODELS}.qwen2_vl._get_image_processor",
    how="replace",
    expect="(hf_processor)",
    since="0.6.6",
    fixed_in="0.7.0",
)
def fast_images(original: Any, hf_processor: Any) -> Any:
    """Let Qwen2-VL take the fast image processor, which newer transformers loads by default."""
    return hf_processor.image_processor


@around(
    "registry.pixel_limits",
    f"{_MODELS}.qwen2_vl.Qwen2VLProcessingInfo.get_image_processor",
    since="0.7.0",
)
def pixel_limits(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Let Qwen2-VL and Qwen2.5-VL read an image's limits from `size`, where they are saved now."""
    own = original(*args, **kwargs)
    own.min_pixels = own.min_pixels or own.size["shortest_edge"]
    own.max_pixels = own.max_pixels or own.size["longest_edge"]
    return own


@around(
    "registry.inspect_here",
    f"{_MODELS}.registry._run_in_subprocess",
    how="replace",
    expect=("(fn)", "7e36eb50a58c", "61ce29dc4bff", "13d2d1754c10"),
    since="0.6.3",
    needs=Capability.PORTABLE_RUNTIME,
)
def inspect_here(original: Any, fn: Any) -> Any:
    """Inspect a class in this process. vLLM starts another, for seconds, to keep CUDA forkable."""
    return fn()


@patch(
    "registry.cohere_norm",
    f"{_MODELS}.commandr.layer_norm_func",
    how="replace",
    expect="bea5a4a11e57",
    needs=Capability.PORTABLE_RUNTIME,
    fixed_in="0.7.0",  # which compiles it by the platform's backend, and ours needs no compiler
)
def cohere_norm(original: Any) -> Any:
    """Run Cohere's norm uncompiled. `torch.compile` needs a C++ compiler, at the first request."""
    from torch.nn.functional import layer_norm

    def norm(x: Any, weight: Any, eps: float) -> Any:
        return (layer_norm(x.float(), x.shape[-1:], eps=eps) * weight).to(x.dtype)

    return norm
