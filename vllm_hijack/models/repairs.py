"""Make a class of vLLM's honour the settings that it ignores, between its build and its weights.

Each class was written for the checkpoints of its day, and takes their settings for granted.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
from torch import nn

from vllm_hijack.compat.layers import activation
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models import layers, weights
from vllm_hijack.models.rotary import kind_of, set_rotary, stays_vllms
from vllm_hijack.models.windows import layer_index

from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs

# What each class asserts of its config. It is built as if that held, and repaired afterwards.
_ASSERTED: dict[str, dict[str, Any]] = {
    "bart": {"tie_word_embeddings": True},
    "commandr": {"tie_word_embeddings": True},
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"tie_word_embeddings": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "reorder_and_upcast_attn": False},
    "gpt_j": {"tie_word_embeddings": False},
    "mpt": {"tie_word_embeddings": True},
    "phi": {"tie_word_embeddings": False},
}


@dataclass
class Build:
    """A model with no weights yet, and what it was built from."""

    model: Any
    config: Any
    cache_config: Any
    quant_config: Any

    def modules(self, *endings: str) -> list[tuple[str, Any]]:
        return [(name, own) for name, own in self.model.named_modules() if name.endswith(endings)]

    def setting(self, key: str, default: Any = None) -> Any:
        return getattr(self.config, key, default)


def build_repaired(
    build: Callable[[], Any], family: str, model_config: Any, cache_config: Any, quant_config: Any
) -> Any:
    """Call `build`, and repair its model. `family` is the name of the class's module in vLLM."""
    config = model_config.hf_config
    pretence = _ASSERTED.get(family, {})
    # vLLM's table can't be built for part of a head.
    if kind_of(config) == "longrope" and not stays_vllms(model_config):
        pretence = {**pretence, "rope_scaling": None}
    with _pretending(config, pretence):
        model = build()
    for repair in _REPAIRS.get(family, ()):
        repair(Build(model, config, cache_config, quant_config))
    set_rotary(model, model_config)
    return model


@contextmanager
def _pretending(config: Any, settings: dict[str, Any]) -> Iterator[None]:
    real = {key: getattr(config, key) for key in settings}
    config.update(settings)
    try:
        yield
    finally:
        config.update(real)


def _tied_head(build: Build) -> None:
    if build.config.tie_word_embeddings:
        weights.load_through(build.model, weights.with_tied_head)


def _untied_head(build: Build) -> None:
    model, config = build.model, build.config
    if config.tie_word_embeddings:
        return
    if not isinstance(getattr(model, "lm_head", None), ParallelLMHead):
        model.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        model.compute_logits = partial(_logits, model)
    weights.load_through(model, partial(weights.into_head, model.lm_head))


def _logits(model: Any, hidden_states: torch.Tensor, sampling_metadata: Any) -> torch.Tensor:
    bias = getattr(model, "final_logits_bias", model.lm_head.bias)
    return model.logits_processor(model.lm_head, hidden_states, sampling_metadata, bias)


def _add_bias(layer: Any, size: int) -> None:
    layer.bias = nn.Parameter(torch.zeros(size), requires_grad=False)
    set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


def _biases(key: str, *names: str) -> Callable[[Build], None]:
    """A repair that gives the named projections a bias, or none, as the config's `key` says."""

    def repair(build: Build) -> None:
        wanted = build.setting(key)
        for _, linear in build.modules(*names):
            if wanted and linear.bias is None:
                size = getattr(linear, "output_size_per_partition", linear.output_size)
                _add_bias(linear, size)
            elif wanted is False:
                linear.bias = None

    return repair


def _replace_attention(build: Build, norms: Callable[[], dict[str, nn.Module]] = dict) -> None:
    for name, stock in build.modules(".self_attn"):
        own = layers.SelfAttention(
            stock, build.config, build.cache_config, build.quant_config, **norms()
        )
        build.model.get_submodule(name.rpartition(".")[0]).self_attn = own


def _head_shapes(build: Build) -> None:
    config = build.config
    size = build.setting("head_dim", config.hidden_size // config.num_attention_heads)
    built = {(qkv.head_size, qkv.total_num_kv_heads) for _, qkv in build.modules(".qkv_proj")}
    if built != {(size, config.num_key_value_heads)}:
        _replace_attention(build)


def _bart(build: Build) -> None:
    model = build.model
    if not build.config.tie_word_embeddings:
        raise UnsupportedError(
            "vLLM's bart class can't compute an lm_head.weight that is not the embedding. "
            "Run this checkpoint with transformers."
        )
    # No parameter, since a checkpoint may leave it out.
    model.register_buffer("final_logits_bias", torch.zeros(len(model.lm_head.weight)), False)
    set_weight_attrs(model.final_logits_bias, {"output_dim": 0})
    model.compute_logits = partial(_logits, model)
    weights.load_through(model, partial(weights.into_logits_bias, model))


def _bloom(build: Build) -> None:
    for _, mlp in build.modules(".mlp"):
        if isinstance(mlp.gelu_impl, nn.GELU):
            mlp.gelu_impl = nn.GELU("tanh")


def _deepseek_v2(build: Build) -> None:
    for _, norm in build.modules("_a_layernorm"):
        norm.variance_epsilon = 1e-6  # whatever the config says of the other norms


def _falcon(build: Build) -> None:
    hidden = build.config.hidden_size
    inner = build.setting("ffn_hidden_size") or 4 * hidden
    options = {"bias": build.config.bias, "skip_bias_add": True, "quant_config": build.quant_config}
    for _, mlp in build.modules(".mlp"):
        mlp.act = activation(build.setting("activation", "gelu"), build.quant_config, inner)
        if inner != 4 * hidden:
            mlp.dense_h_to_4h = ColumnParallelLinear(hidden, inner, **options)
            mlp.dense_4h_to_h = RowParallelLinear(
                inner, hidden, reduce_results=mlp.reduce_row_parallel_results, **options
            )


def _gpt2(build: Build) -> None:
    for name, attention in build.modules(".attn.attn"):
        if not build.config.scale_attn_weights:
            attention.impl.scale = 1.0
        if build.config.scale_attn_by_inverse_layer_idx:
            attention.impl.scale /= layer_index(name) + 1


def _gpt_bigcode(build: Build) -> None:
    if not build.config.scale_attn_weights:
        for _, attention in build.modules(".attn.attn"):
            attention.impl.scale = 1.0
    if not build.config.multi_query:
        weights.load_through(build.model, partial(weights.with_heads_apart, build.config.n_head))


def _mpt(build: Build) -> None:
    for _, attention in build.modules(".attn.attn"):
        attention.impl.scale = build.config.attn_config["softmax_scale"] or attention.impl.scale
    for _, norm in build.modules(".norm_1", ".norm_2", ".norm_f"):
        norm.eps = build.setting("layer_norm_epsilon", norm.eps)


def _olmoe(build: Build) -> None:
    config = build.config
    kv_size = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    norm = layers.NormOverHeads
    _replace_attention(build, lambda: {"q_norm": norm(config.hidden_size), "k_norm": norm(kv_size)})
    for _, any_norm in build.modules("norm"):
        any_norm.variance_epsilon = config.rms_norm_eps
    for _, experts in build.modules(".experts"):
        experts.renormalize = config.norm_topk_prob


def _dbrx(build: Build) -> None:
    for _, experts in build.modules(".experts"):
        experts.renormalize = build.config.ffn_config.moe_normalize_expert_weights is not None


def _persimmon(build: Build) -> None:
    hidden = build.config.hidden_size
    for _, attention in build.modules(".self_attn"):  # vLLM's divides the input by the ranks twice
        attention.dense = RowParallelLinear(hidden, hidden, quant_config=build.quant_config)
    for _, norm in build.modules(".q_layernorm", ".k_layernorm"):
        norm.eps = build.config.layer_norm_eps
    for _, mlp in build.modules(".mlp"):
        mlp.act = get_act_fn(build.config.hidden_act)


def _phi(build: Build) -> None:
    config = build.config
    if build.setting("qk_layernorm"):
        size = config.hidden_size // config.num_attention_heads
        norm = partial(layers.HeadNorm, size, config.layer_norm_eps)
        _replace_attention(build, lambda: {"q_layernorm": norm(), "k_layernorm": norm()})


def _phimoe(build: Build) -> None:
    from vllm.model_executor.models.phimoe import sparsemixer

    jitter = build.config.router_jitter_noise
    for _, experts in build.modules(".experts"):
        experts.custom_routing_function = lambda gating_output, **_: sparsemixer(
            gating_output, jitter
        )
    if build.config.lm_head_bias:
        build.model.compute_logits = partial(_logits, build.model)
    else:
        build.model.lm_head.bias = None


def _stablelm(build: Build) -> None:
    config = build.config
    if build.setting("qk_layernorm"):
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        norm = partial(
            layers.NormPerHead, size=config.hidden_size // heads, eps=config.layer_norm_eps
        )
        _replace_attention(
            build, lambda: {"q_layernorm": norm(heads), "k_layernorm": norm(kv_heads)}
        )
    if build.setting("use_parallel_residual"):
        decoder = build.model.model
        decoder.layers = nn.ModuleList(map(layers.ParallelResidual, decoder.layers))


_attention_bias = _biases("attention_bias", ".qkv_proj", ".o_proj")

_REPAIRS: dict[str, tuple[Callable[[Build], None], ...]] = {
    "bart": (_bart,),
    "bloom": (_bloom, _untied_head),
    "commandr": (_attention_bias, _untied_head),
    "dbrx": (_dbrx,),
    "deepseek_v2": (
        _deepseek_v2,
        _biases("attention_bias", ".q_a_proj", ".kv_a_proj_with_mqa", ".o_proj"),
        _tied_head,
    ),
    "falcon": (_falcon,),
    "gemma": (_attention_bias, _untied_head),
    "gemma2": (_untied_head,),
    "gpt2": (_gpt2, _untied_head),
    "gpt_bigcode": (_gpt_bigcode, _untied_head),
    "gpt_j": (_tied_head,),
    "granitemoe": (_attention_bias,),
    "jais": (_untied_head,),
    "jamba": (_tied_head,),
    "mixtral": (_head_shapes,),
    "mpt": (_mpt, _untied_head),
    "olmo": (_head_shapes,),
    "olmoe": (_attention_bias, _olmoe, _tied_head),
    "opt": (_untied_head,),
    "persimmon": (_persimmon, _tied_head),
    "phi": (_phi, _head_shapes, _tied_head),
    "phimoe": (_phimoe, _attention_bias, _tied_head),
    "qwen2": (_head_shapes,),
    "qwen2_moe": (_biases("qkv_bias", ".qkv_proj"),),
    "stablelm": (_stablelm,),
    "starcoder2": (_head_shapes,),
}
