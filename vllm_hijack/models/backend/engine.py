"""Fit an engine's config to a model on the backend, or refuse it by name."""

from __future__ import annotations

import math
from typing import Any

import torch

from vllm_hijack import layer
from vllm_hijack.compat import configs
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.core.log import logger
from vllm_hijack.models import recurrent
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.models.backend.sizes import caches_of, widest

# The head sizes that both FlashAttention and vLLM's paged kernel are compiled for.
KERNEL_SIZES = (64, 96, 128, 192, 256)


def fit(name: str, plan: Plan, engine: Any) -> None:
    model = engine.model_config
    if not plan.paged:
        logger.warning(
            "%s takes the slower path, one sequence at a time with its own cache, because %s.%s",
            name,
            plan.why_not_paged,
            " No cache of its own works here, so each token recomputes its whole sequence."
            * (plan.way == "uncached"),
        )
    elif not layer.active_profile().supports(Capability.PORTABLE_RUNTIME):
        plan = _for_vllms_kernels(name, plan, engine)
    elif layer.active_profile().supports(Capability.STATIC_SHAPES) or not layer.on(
        "registry.layer_caches"
    ):
        plan = _with_one_shape(plan)

    facts_of(model).backend = plan
    engine.cache_config.sliding_window = model.get_sliding_window()
    if plan.mixers:
        stages = map(plan.in_stage, range(engine.parallel_config.pipeline_parallel_size))
        recurrent.fit(name, engine, max(sum(m.state_bytes for m in own.mixers) for own in stages))
    elif not plan.paged:
        recurrent.turn_off(name, engine, "it keeps its own cache")
    if not _sizes_follow(plan, engine):
        raise UnsupportedError(
            f"{name} runs on the Transformers backend, which needs the patch "
            "registry.backend_cache. `vllm-hijack plan` says why it was left out."
        )
    if plan.why_eager:
        model.enforce_eager = True
        if engine.device_config.device_type == "cuda":
            model.use_async_output_proc = False  # as vLLM has it for any eager engine there
        logger.info("%s runs eagerly, without CUDA graphs: %s.", name, plan.why_eager)
    else:
        logger.info("%s uses the paged cache, and can be captured in a CUDA graph.", name)


def _for_vllms_kernels(name: str, plan: Plan, engine: Any) -> Plan:
    def refuse(what: str, fix: str) -> UnsupportedError:
        return UnsupportedError(
            f"{name} has {what}, which vLLM's attention kernels on this device lack. {fix}"
        )

    elsewhere = "Use a profile with portable_runtime or gpu_attention."
    windows = {each.window for each in plan.layers}
    by_layer = facts_of(engine.model_config).own_windows
    if any(each.sinks for each in plan.layers) and not by_layer:
        raise refuse("attention sinks", elsewhere)
    # vLLM has one window for all layers, and has checked the engine's settings against it.
    if windows not in ({None}, {engine.cache_config.sliding_window}) and not by_layer:
        shortest = min(filter(None, windows))
        raise refuse("a sliding window per layer", f"Set max_model_len={shortest} or less.")
    # Only FlashAttention caps scores, and it takes neither float32 nor a window.
    flash = windows == {None} and engine.model_config.dtype != torch.float32
    if any(each.soft_cap for each in plan.layers) and not (flash or layer.on("attention.soft_cap")):
        raise refuse("a soft cap on attention, in float32 or with a sliding window", elsewhere)
    if (size := max((each.cache_shape[1] for each in plan.layers), default=0)) > KERNEL_SIZES[-1]:
        raise refuse(
            f"heads of size {size}", "Use a profile with portable_runtime, such as triton."
        )
    return _with_one_shape(plan, min(own for own in KERNEL_SIZES if own >= size))


def _with_one_shape(plan: Plan, size: int = 0) -> Plan:
    """Narrower heads are padded, and fewer ones repeated."""
    heads = math.lcm(*(each.kv_heads for each in plan.layers))
    if any(each.heads % heads for each in plan.layers):
        raise UnsupportedError(
            "This model's layers have numbers of heads that no one shape of cache fits. Use a "
            "profile with portable_runtime and no static shapes, and registry.layer_caches."
        )
    return plan._replace(
        cache_shape=(heads, max([size, *(own for _, own in plan.caches.values())]))
    )


def _sizes_follow(plan: Plan, engine: Any) -> bool:
    model, parallel = engine.model_config, engine.parallel_config
    if not plan.paged:
        return configs.tell_of_requests(model, parallel)
    seen = model.get_num_layers(parallel), model.get_num_kv_heads(parallel), model.get_head_size()
    return seen == (len(caches_of(model, parallel)), *widest(plan))
