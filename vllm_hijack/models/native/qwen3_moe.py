"""Qwen3's mixtures of experts: its dense layer, with experts in the place of the MLP."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

from vllm_hijack.core.log import logger
from vllm_hijack.models.experts import are_fused
from vllm_hijack.models.native import sparse
from vllm_hijack.models.native.dense import DenseForCausalLM
from vllm_hijack.models.native.spec import LayerSpec, Spec, gate, head_size, rope

from vllm.model_executor.layers.layernorm import RMSNorm


class SparseForCausalLM(DenseForCausalLM):
    # vLLM finds each token's adapter by its row, and an expert gets only some of the rows.
    supported_lora_modules: ClassVar = ["qkv_proj", "o_proj"]
    gives_way = True

    @classmethod
    def fit(cls, engine: Any) -> None:
        model, ranks = engine.model_config, engine.parallel_config.tensor_parallel_size
        if not are_fused(model.hf_text_config.moe_intermediate_size, ranks, model.quantization):
            logger.info("%s runs eagerly, since each of its experts runs apart.", model.model)
            model.enforce_eager, model.use_async_output_proc = True, False


class Qwen3MoeForCausalLM(SparseForCausalLM):
    @classmethod
    def describe(cls, config: Any, length: int) -> Spec:
        sparse.check_activation(config)
        rotary = rope(config, length, config.rope_theta, config.rope_scaling)
        window = config.sliding_window if getattr(config, "use_sliding_window", False) else None

        def layer(index: int) -> LayerSpec:
            in_step = config.num_experts and (index + 1) % config.decoder_sparse_step == 0
            is_sparse = in_step and index not in (config.mlp_only_layers or ())
            return LayerSpec(rotary, window, mlp=sparse.SparseMLP if is_sparse else None)

        norm = partial(RMSNorm, eps=config.rms_norm_eps)
        return Spec(
            config,
            layers=[layer(index) for index in range(config.num_hidden_layers)],
            norm=norm,
            activation=gate(config.hidden_act),
            attention_scale=head_size(config) ** -0.5,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=norm,
        )
