"""The steps of `vllm_hijack.startup.stages`, which has their order and their code.

The steps of one stage share its function. It runs once, and takes those that the plan selects.
"""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.core.record import Patch
from vllm_hijack.startup import stages

_CONFIG, _ARGUMENTS = "vllm.config", "vllm.engine.arg_utils.EngineArgs"
_LOADER = "vllm.model_executor.model_loader"
_PORTABLE = Capability.PORTABLE_RUNTIME
#: What each stage stands around.
_TARGETS: dict[Any, Any] = {
    stages.take_arguments: f"{_ARGUMENTS}.create_engine_config",
    stages.choose_device: f"{_CONFIG}.DeviceConfig.__init__",
    stages.make_model_config: f"{_ARGUMENTS}.create_model_config",
    stages.read_config: "vllm.transformers_utils.config.get_config",
    stages.choose_dtype: f"{_CONFIG}._get_and_verify_dtype",
    stages.choose_context: f"{_CONFIG}._get_and_verify_max_len",
    stages.choose_route: f"{_CONFIG}.ModelConfig._init_multimodal_config",
    stages.check_engine: {
        "0.6.2": f"{_CONFIG}.EngineConfig.__post_init__",
        "0.6.4": f"{_CONFIG}.VllmConfig.__post_init__",
    },
    stages.load_tokenizer: "vllm.transformers_utils.tokenizer.get_tokenizer",
    stages.load_model: f"{_LOADER}.get_model",
    stages.build_model: f"{_LOADER}.loader._initialize_model",
}
# Those whose parameters differ between releases.
_EXPECT: dict[Any, tuple[str, ...]] = {
    stages.load_model: ("(*, model_config, load_config, ...)", "(*, vllm_config)"),
    stages.build_model: (
        "(model_config, load_config, lora_config, cache_config, ...)",
        "(vllm_config, ...)",
    ),
}
PATCHES: list[Patch] = []


def _step(id: str, stage: Any, reason: str, **options: Any) -> Patch:
    declare = around(id, _TARGETS[stage], reason=reason, expect=_EXPECT.get(stage, ""), **options)
    PATCHES.append(declare(stage))
    return PATCHES[-1]


def within(patch: Patch, *own_stages: Any) -> None:
    """Have these stages run too, for a patch that acts within them."""
    for stage in own_stages:
        patch.also(_TARGETS[stage])(stage)


_step(
    "config.neuron_route",
    stages.take_arguments,
    """Send a model to transformers-neuronx if that computes it correctly, and else to XLA.

    For the SDK, a block is as long as a sequence whatever `device` and `max_model_len` were, and
    features, buckets, cores and memory are checked before anything is compiled.""",
    needs=Capability.NEURON_EXECUTOR,
)
_step(
    "platform.device",
    stages.choose_device,
    "Take the device from the profile, and refuse one that is absent or contradicts `device=`.",
    required=True,
)
download_dir = _step(
    "registry.download_dir",
    stages.make_model_config,
    "Honour `download_dir` for a model's config and code. vLLM does so for weights only.",
)
within(download_dir, stages.read_config)
_step(
    "config.native_classes",
    stages.read_config,
    "Read the configs of Qwen3 and Gemma 3, even on a transformers that is older than they are.",
)
_step(
    "registry.kernel_names",
    stages.read_config,
    "Without trust, blank the private config keys by which transformers fetches and runs code.",
    required=True,
)
_step(
    "attention.gemma2_context",
    stages.read_config,
    "Give Gemma 2 its whole context. vLLM cuts it to the window of its alternate layers.",
    needs=_PORTABLE,
    requires="attention.layer_windows",
)
_step(
    "config.normalise",
    stages.read_config,
    "Complete the config as vLLM's classes read it. Newer transformers drops or renames keys.",
)
_step(
    "config.dtype",
    stages.choose_dtype,
    "Let the profile say what `dtype=auto` means. vLLM's float16 is the best choice only on a GPU.",
)
_step(
    "config.gemma3_dtype",
    stages.choose_dtype,
    "Keep Gemma 3 out of float16, in which it overflows. vLLM falls back on that.",
)
_step(
    "config.gemma3_context",
    stages.choose_context,
    "Keep Gemma 3 to its context. vLLM multiplies it by a rope factor that it already includes.",
)
_step(
    "registry.choose",
    stages.choose_route,
    "Choose a model's route before the config asks the registry its first question.",
)
_step(
    "registry.configure",
    stages.check_engine,
    "Log each model's route, and refuse before any weight loads what the route can't run.",
    requires="registry.resolve",
)
_step(
    "config.features",
    stages.check_engine,
    "Refuse by name, before any weight loads, a setting or a model that the profile rules out.",
    required=True,
)
_step(
    "config.native_prepare",
    stages.check_engine,
    "Let a native class refuse a config before any worker starts.",
    requires=("registry.choose", "registry.resolve"),
)
_step(
    "config.static_limits",
    stages.check_engine,
    "Refuse by name what can't run in static shapes on one core.",
    needs=Capability.STATIC_SHAPES,
    required=True,
)
_step(
    "registry.limits",
    stages.check_engine,
    "Refuse by name a model's setting that its class would ignore and no repair covers.",
)
_step(
    "config.tokenizer",
    stages.load_tokenizer,
    "Let an old tokenizer, such as ChatGLM's, take the `padding_side` that transformers passes.",
)
_step(
    "registry.own_head",
    stages.load_model,
    "Use a head that differs from the embedding, with a warning, though the config ties them.",
)
_step(
    "attention.layer_windows",
    stages.load_model,
    "Give each attention layer the window that transformers gives it.",
    needs=_PORTABLE,
    requires="attention.backend",
    required=True,
)
_step(
    "registry.repairs",
    stages.build_model,
    "Honour what a class silently ignores: rope scaling, biases, an untied head and the like.",
)
_step(
    "registry.layouts",
    stages.build_model,
    "Load tensors that are named and stacked as transformers 5 holds them.",
)
_step(
    "registry.audit",
    stages.build_model,
    """Refuse a parameter that no tensor filled, where vLLM would run on uninitialised memory.

    For a class that was chosen by `model_type`, also refuse a tensor that it doesn't read.""",
)
