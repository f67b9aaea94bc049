"""Decide whether a model takes images on the Transformers backend. If not, it may take text."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

from vllm_hijack import families, layer
from vllm_hijack.checkpoint import beside, remote
from vllm_hijack.compat import configs, registry
from vllm_hijack.compat.dependencies import is_at
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import UnsupportedError, some
from vllm_hijack.core.facts import facts_of
from vllm_hijack.core.log import logger
from vllm_hijack.core.settings import ROUTE, exported
from vllm_hijack.models import backend, resolve
from vllm_hijack.models.vision.plan import Vision

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_RULED_OUT = ("enable_prompt_adapter", "cpu_offload_gb")
# The others quantise every layer, or hold the tensors of whichever class they were saved from.
_FORMATS = ("auto", "safetensors", "pt", "npcache", "dummy")


def settle(model: Any, arguments: Any, limits: Any) -> Any:
    """Returns the `limit_mm_per_prompt` that is left for vLLM to act on."""
    facts, names = facts_of(model), model.hf_config.architectures or []
    name = resolve.image_text_class(model.hf_config)
    if not name or facts.pooling or remote.model_reference(model.hf_config):
        return limits
    if layer.active_plan().models.keys() & names or registry.is_someone_elses(names):
        return limits
    stock = resolve.is_in_vllm(model.hf_config) and resolve.wanted_route() == "auto"
    if stock and not _falls_short(model, arguments):
        return limits
    wanted = any((limits or {}).values())
    try:
        if limits and not wanted and "image" in limits:
            raise UnsupportedError("limit_mm_per_prompt allows no image")
        for obstacle in _obstacles(model, arguments):
            raise UnsupportedError(obstacle)
        facts.vision = _probed(model, name, arguments)
    except UnsupportedError as error:
        facts.why_blind = why = str(error).rstrip(".")
        if stock:
            logger.info("%s stays on vLLM's class, because %s.", model.model, why)
            return limits
        if wanted:
            raise UnsupportedError(
                f"{name} can't take images here, because {why}. Leave out limit_mm_per_prompt to "
                "try it on text alone."
            ) from error
        say = logger.info if limits else logger.warning
        say("%s is served for text only, because %s.", model.model, why)
    facts.media_limits = dict(limits or {})
    return None


def adopt(model: Any) -> None:
    """Tell vLLM only now, since it turns prefix caching off for any model that takes images."""
    from vllm.config import MultiModalConfig

    facts = facts_of(model)
    if vision := facts.vision:
        model.multimodal_config = MultiModalConfig(limit_per_prompt=facts.media_limits or {})
        logger.info(
            "%s takes %s input of up to %d tokens each, and keeps %.2f GiB free for that.",
            vision.architecture,
            " and ".join(vision.markers),
            vision.cost.most_tokens,
            vision.cost.nbytes / 2**30,
        )


def _falls_short(model: Any, arguments: Any) -> bool:
    """Whether vLLM's own class for the model can't do what this engine needs."""
    blinded = families.by_type(model.hf_config.model_type).blinded_by
    if blinded and is_at("transformers", f">={backend.NEEDS}") and blinded(_image_settings(model)):
        return True
    return bool(arguments and arguments.enable_lora) and not registry.takes_adapters(model)


def _image_settings(model: Any) -> dict[str, Any]:
    older, newer = (beside.optional(model, name) for name in _PROCESSOR_FILES)
    return newer.get("image_processor") or older


def _obstacles(model: Any, arguments: Any) -> Iterator[str]:
    profile = layer.active_profile()
    if arguments is None:
        yield "its engine was not made from EngineArgs"
    if resolve.wanted_route() == "native":
        yield f"{ROUTE} is native"
    if not any(beside.find(model, name) for name in _PROCESSOR_FILES):
        yield f"it has no {_PROCESSOR_FILES[0]}"
    if not is_at("transformers", f">={backend.NEEDS}"):
        yield f"that needs transformers {backend.NEEDS} or later"
    in_graphs = any(map(profile.supports, (Capability.STATIC_SHAPES, Capability.NEURON_EXECUTOR)))
    if in_graphs or not configs.has_gpu_runner(profile):
        yield f"the profile {profile.name} runs only text on this device"
    asked = ["speculative_model"] * configs.speculates(arguments)
    asked += [name for name in _RULED_OUT if getattr(arguments, name)]
    asked += ["num_scheduler_steps"] * (arguments.num_scheduler_steps > 1)
    form = getattr(arguments.load_format, "value", arguments.load_format)
    asked += [f"load_format={form}"] * (form not in _FORMATS)
    asked += ["VLLM_USE_V1"] * configs.asks_for_v1()
    if asked:
        yield f"the engine has {' and '.join(asked)}"


def _probed(model: Any, name: str, arguments: Any) -> Vision:
    from vllm_hijack.models.backend import packed
    from vllm_hijack.models.backend.build import build_empty, local_keys, shortened
    from vllm_hijack.models.backend.names import Names
    from vllm_hijack.models.backend.probe import Engine, make_plan
    from vllm_hijack.models.backend.stand_in import brief, sandbox
    from vllm_hijack.models.vision.probe import probe

    hf_class = resolve.from_transformers(name)
    config = resolve.own_config(copy.deepcopy(model.hf_config), name)
    quantised = bool(model.quantization or getattr(config, "quantization_config", None))
    ranks, stages = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
    plan = make_plan(hf_class, config, Engine(model.max_model_len, ranks, stages, quantised))
    if not plan.paged:
        raise UnsupportedError(
            f"its language model can't use the paged cache: {plan.why_not_paged}"
        )
    source = {
        "pretrained_model_name_or_path": beside.source_of(model),
        "revision": model.revision,
        "cache_dir": facts_of(model).download_dir,
    }
    # A tokenizer that has used threads warns in every worker that is forked later.
    with sandbox(), exported({"TOKENIZERS_PARALLELISM": "false"}):
        try:
            short = shortened(config, local_keys(config, sys.maxsize))
            empty = build_empty(hf_class, short, packed.NAME)
            names = Names(empty)
            vision = probe(empty, Vision(name, plan, source, {}, ""), model)
        except UnsupportedError:
            raise
        except Exception as error:  # the model's and the processor's code may raise anything
            raise UnsupportedError(f"its code fails on a test image ({brief(error)})") from error
    if vision.blocks and arguments.kv_cache_dtype != "auto":
        raise UnsupportedError("its images' tokens see each other, which kv_cache_dtype rules out")
    if arguments.load_format != "dummy":
        any_layer = facts_of(model).scheme is not None  # unlike vLLM's methods
        _check_tensors(beside.tensor_names(model), names, vision.towers, any_layer)
    return vision


def _check_tensors(saved: list[str], names: Any, towers: tuple[str, ...], any_layer: bool) -> None:
    """A checkpoint that was cut down to its text, or quantised whole, still serves text."""
    within = tuple(f"{tower}." for tower in towers)
    own = {name: names.own_name(name)[0] for name in saved}
    found = {name for name in own.values() if name.startswith(within)}
    if saved and not found:
        raise UnsupportedError("its weights have no vision tower")
    scales = ("_scale", "_scale_inv", ".scales", ".qweight", "_packed", ".absmax")
    odd = sorted(name for name in found - names.whole.keys() if name.endswith(scales))
    if odd and not any_layer:
        raise UnsupportedError(f"its vision tower is quantised ({some(odd)})")
