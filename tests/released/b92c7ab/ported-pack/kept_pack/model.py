"""Kept on vLLM's layers. `vllm-hijack port` wrote this from the modelling code."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

from vllm_hijack.models.native.kit import (
    DenseForCausalLM,
    LayerNorm,
    LayerSpec,
    Spec,
    assume,
    gate,
    head_size,
    rope,
)


class KeptForCausalLM(DenseForCausalLM):
    #: The checkpoint's modules, each with the blocks' name for it. `{}` is a layer's number.
    tensors: ClassVar = {
        "model.norm": "model.norm",
        "model.embed_tokens": "model.embed_tokens",
        "lm_head": "lm_head",
        "model.layers.{}.self_attn.o_proj": "model.layers.{}.self_attn.o_proj",
        "model.layers.{}.self_attn.q_proj": "model.layers.{}.self_attn.q_proj",
        "model.layers.{}.self_attn.k_proj": "model.layers.{}.self_attn.k_proj",
        "model.layers.{}.self_attn.v_proj": "model.layers.{}.self_attn.v_proj",
        "model.layers.{}.mlp.down_proj": "model.layers.{}.mlp.down_proj",
        "model.layers.{}.mlp.gate_proj": "model.layers.{}.mlp.gate_proj",
        "model.layers.{}.mlp.up_proj": "model.layers.{}.mlp.up_proj",
        "model.layers.{}.input_layernorm": "model.layers.{}.input_layernorm",
    }

    @classmethod
    def describe(cls, config: Any, length: int) -> Spec:
        # The modelling code goes another way where one of these fails.
        assume(not config.use_qk_norm, "not config.use_qk_norm")

        def layer(index: int) -> LayerSpec:
            rotary = rope(
                config,
                length,
                config.rope_theta,
                config.rope_scaling,
                interleaved=True,
            )
            return LayerSpec(rotary)

        return Spec(
            config,
            layers=[layer(index) for index in range(config.num_hidden_layers)],
            norm=partial(LayerNorm, eps=config.layer_norm_eps, bias=False),
            activation=gate(config.hidden_act),
            attention_scale=head_size(config) ** (-0.5),
            layout="parallel",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            logit_scale=config.logit_scale,
        )
