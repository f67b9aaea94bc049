"""vLLM's model classes, made to compute what their configs say."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_hijack import Capability, patch
from vllm_hijack.compat import configs
from vllm_hijack.compat.targets import ENGINE_CONFIG_MADE

_INITIALIZE = "vllm.model_executor.model_loader.loader._initialize_model"
_ITS_SIGNATURE = (
    "(model_config, load_config, lora_config, cache_config, ...)",
    "(vllm_config, ...)",
)


@patch("registry.repairs", _INITIALIZE, expect=_ITS_SIGNATURE)
def repairs(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Honour what a class silently ignores: rope scaling, biases, an untied head and the like."""
    from vllm_hijack.models.limits import family_of
    from vllm_hijack.models.repairs import build_repaired

    given, build = configs.given_to(wrapped, args, kwargs), partial(wrapped, *args, **kwargs)
    if not (configs.is_outermost(given) and (family := family_of(given.model_config))):
        return build()
    quant_config = configs.quant_config(given)
    return build_repaired(build, family, given.model_config, given.cache_config, quant_config)


@patch("registry.audit", _INITIALIZE, expect=_ITS_SIGNATURE)
def audit(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuse a parameter that no tensor filled, where vLLM would run on uninitialised memory.

    For a class that was chosen by `model_type`, also refuse a tensor that it doesn't read.
    """
    from vllm_hijack.models.audit import audit_first_load
    from vllm_hijack.models.resolve import route_of

    given = configs.given_to(wrapped, args, kwargs)
    if not configs.is_outermost(given):
        return wrapped(*args, **kwargs)
    model, route = wrapped(*args, **kwargs), route_of(given.model_config)
    # Under these formats the first `load_weights` is a trainer's, and may be partial.
    reads = given.load_config.load_format not in ("dummy", "sharded_state")
    if reads and hasattr(model, "load_weights") and not route.hf_class:  # the backend has its own
        audit_first_load(model, given.model_config, strict=route.kind == "model_type")
    return model


# After the audit, and so around it: the audit sees the names that the class does.
@patch("registry.layouts", _INITIALIZE, expect=_ITS_SIGNATURE)
def layouts(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Load tensors that are named and stacked as transformers 5 holds them."""
    from vllm_hijack.models.layouts import MODEL_TYPES, in_older_layout
    from vllm_hijack.models.weights import load_through

    model = wrapped(*args, **kwargs)
    model_type = configs.given_to(wrapped, args, kwargs).model_config.hf_config.model_type
    if model_type in MODEL_TYPES and hasattr(model, "load_weights"):
        load_through(model, partial(in_older_layout, model_type))
    return model


@patch(
    "registry.own_head",
    "vllm.model_executor.model_loader.get_model",
    expect=("(*, model_config, load_config, ...)", "(*, vllm_config)"),
)
def own_head(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Use a head that differs from the embedding, with a warning, though the config ties them."""
    from vllm_hijack.models.heads import untie_if_different
    from vllm_hijack.models.resolve import route_of

    given = configs.given_to(wrapped, args, kwargs)
    if not route_of(given.model_config).hf_class:  # the backend unties as it loads
        untie_if_different(given.model_config, given.load_config)
    return wrapped(*args, **kwargs)


@patch("registry.limits", ENGINE_CONFIG_MADE, expect="(self)")
def limits(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Refuse by name a model's setting that its class would ignore and no repair covers."""
    from vllm_hijack.models.limits import check

    wrapped(*args, **kwargs)
    if configs.is_whole(instance):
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
