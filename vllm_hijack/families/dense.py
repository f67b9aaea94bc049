"""Dense decoders of Llama's shape or near it, and state-space ones."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from vllm_hijack.families.family import (
    ATTENTION_BIAS,
    SILU,
    Family,
    default,
    name_period,
    period_of,
)

if TYPE_CHECKING:
    from vllm_hijack.models.repairs import Build


def _phi(build: Build) -> None:
    if build.setting("qk_layernorm"):
        build.norm_heads("q_layernorm", "k_layernorm", "one for all", build.config.layer_norm_eps)


def _stablelm(build: Build) -> None:
    if build.setting("qk_layernorm"):
        build.norm_heads("q_layernorm", "k_layernorm", "one each", build.config.layer_norm_eps)
    if build.setting("use_parallel_residual"):
        build.parallel_residual()


def _olmo2(build: Build) -> None:
    config = build.config
    in_thirds = build.splits_in_thirds("Olmo2Attention")
    if in_thirds and config.num_key_value_heads != config.num_attention_heads:
        build.norm_heads("q_norm", "k_norm", "across them", config.rms_norm_eps)


def _persimmon(build: Build) -> None:
    config = build.config
    for attention in build.modules(".self_attn"):  # vLLM's divides the input by the ranks twice
        attention.dense = build.row_linear(config.hidden_size, config.hidden_size)
    build.set("eps", config.layer_norm_eps, ".q_layernorm", ".k_layernorm")
    for mlp in build.modules(".mlp"):
        mlp.act = build.activation(config.hidden_act, config.intermediate_size)


def older_layer_names(settings: dict[str, Any]) -> None:
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    for key in filter(settings.get, ("layer_types", "layers_block_type")):
        settings[key] = [names.get(name, name) for name in settings[key]]


def outer_tie_holds(config: Any) -> None:
    """The multimodal class goes by the outer config, and the native class by the inner one."""
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings


def _minicpm3(settings: dict[str, Any]) -> None:
    # vLLM sizes the cache by this key, which transformers 5 sets to the width of the rope.
    if settings.get("head_dim") and settings.get("rope_parameters"):
        settings["head_dim"] = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]


def past_the_full_layers(config: Any, layer: int) -> bool:
    return bool(layer >= config.max_window_layers)


FAMILIES = (
    Family("llama mistral granite phi3", rope_table=True),
    Family(
        "cohere",
        "commandr",
        only={**SILU, "head_dim": lambda own: [own.hidden_size // own.num_attention_heads]},
        asserted={"tie_word_embeddings": True},
        biases=ATTENTION_BIAS,
        ties="always",
        rope_table=True,
    ),
    # Until 0.8, vLLM's class halves the turned part of a head once for every layer.
    Family("glm", rope_table=True),
    Family("olmo", only=SILU, fixed_heads=True, rope_table=True),
    Family("cohere2", normalise=name_period, beyond_vllm=lambda config: not period_of(config)),
    Family("olmo2", only=SILU, repair=_olmo2),
    Family("olmo3", local_theta="rope_theta"),
    Family(
        "persimmon",
        # vLLM's class was written for Fuyu, which nests this config.
        normalise=lambda config: default(config, "text_config", copy.copy(config)),
        ungrouped=True,
        repair=_persimmon,
        ties="never",
        rope_table=True,
    ),
    Family(
        "phi",
        normalise=lambda own: default(own, "n_inner", getattr(own, "intermediate_size", None)),
        asserted={"tie_word_embeddings": False},
        repair=_phi,
        fixed_heads=True,
        ties="never",
        rope_table=True,
    ),
    Family("qwen2", slides=past_the_full_layers, fixed_heads=True, rope_table=True),
    Family("qwen3", slides=past_the_full_layers),
    Family("qwen3_5", normalise=outer_tie_holds),
    Family("minicpm3", convert=_minicpm3),
    Family("stablelm", only=SILU, repair=_stablelm, rope_table=True),
    Family("starcoder2", fixed_heads=True, rope_table=True),
    Family("bamba mamba mamba2 falcon_mamba", state_space=True),
    Family("zamba zamba2", convert=older_layer_names, state_space=True),
    Family("eagle", unstored=r"^model\.(lm_head|model\.norm|model\.layers\.0\.input_layernorm)\."),
)
