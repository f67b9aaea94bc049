"""Tiny configs of the decoder-only architectures that both vLLM and transformers have.

A case is `(model_type, settings)`, for the `tiny` fixture. Windows and original contexts are
shorter than the longest of `engines.PROMPTS`.
"""

_MHA = {"num_key_value_heads": 4}
_DBRX = {
    **dict.fromkeys(("intermediate_size", "num_key_value_heads"), ...),
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 500.0},
    "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
}
_DEEPSEEK = {
    **_MHA,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}
_QWEN2_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}

#: By model type, the least that each needs beyond `checkpoints.save_tiny`'s defaults.
ARCHITECTURES = {
    "bloom": {},
    "cohere": {"logit_scale": 0.5},
    "dbrx": _DBRX,
    "deepseek_v2": _DEEPSEEK,
    "falcon": {},
    "gemma": {"head_dim": 24},
    "gemma2": {
        "head_dim": 24,
        "query_pre_attn_scalar": 8,
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "granite": {
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.5,
    },
    "llama": {},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "mpt": {},
    "nemotron": {},
    "olmo": _MHA,
    "olmoe": {**_MHA, "num_experts": 4, "num_experts_per_tok": 2},
    "opt": {"ffn_dim": 96},
    "persimmon": {},
    "phi": _MHA,
    "phi3": {"sliding_window": 20},
    "phimoe": {"num_local_experts": 4},
    "qwen2": {},
    "qwen2_moe": _QWEN2_MOE,
    "stablelm": {},
    "starcoder2": {"sliding_window": 8},
}


def case(model_type, **settings):
    return model_type, {**ARCHITECTURES[model_type], **settings}


_TIED, _UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
_LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
_ORIGINAL = {"original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GROUPED = {"num_key_value_heads": 2}


def longrope(pairs=8, **more):
    factors = {
        "short_factor": [1 + i / 10 for i in range(pairs)],
        "long_factor": [2.0 + i for i in range(pairs)],
    }
    return {**_ORIGINAL, "rope_scaling": {"type": "longrope", **factors, **more}}


#: Each architecture's switches, several at a time.
VARIANTS = {
    "bloom-six-heads": case(
        "bloom",
        hidden_size=72,
        num_attention_heads=6,
        apply_residual_connection_post_layernorm=True,
        **_UNTIED,
    ),
    "cohere-qk-norm": case("cohere", use_qk_norm=True, attention_bias=True, **_UNTIED, **_LINEAR),
    "dbrx-unnormalised": case(
        "dbrx", ffn_config={**_DBRX["ffn_config"], "moe_normalize_expert_weights": None}
    ),
    "deepseek_v2-groups": case(
        "deepseek_v2",
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.0,
        attention_bias=True,
        rms_norm_eps=0.05,
        **_TIED,
    ),
    "deepseek_v2-yarn": case(
        "deepseek_v2", q_lora_rank=None, n_group=4, topk_group=1, rope_scaling=_YARN
    ),
    "falcon-alibi": case("falcon", alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "falcon-new": case(
        "falcon", new_decoder_architecture=True, num_kv_heads=2, bias=True, **_LINEAR
    ),
    "falcon-one-norm": case(
        "falcon",
        new_decoder_architecture=True,
        num_kv_heads=2,
        num_ln_in_parallel_attn=1,
        ffn_hidden_size=96,
        activation="relu",
        **_UNTIED,
    ),
    "gemma-biases": case("gemma", attention_bias=True, **_UNTIED, **_LINEAR),
    "gemma2-layer-types": case(
        "gemma2",
        layer_types=["full_attention", "sliding_attention"],
        attention_bias=True,
        **_UNTIED,
        **_LINEAR,
    ),
    "gpt2-scales": case(
        "gpt2",
        scale_attn_weights=False,
        scale_attn_by_inverse_layer_idx=True,
        reorder_and_upcast_attn=True,
        n_inner=80,
        **_UNTIED,
    ),
    "gpt_bigcode-mha": case(
        "gpt_bigcode", multi_query=False, scale_attn_weights=False, **_MHA, **_UNTIED
    ),
    "gpt_neox-serial": case(
        "gpt_neox",
        use_parallel_residual=False,
        attention_bias=False,
        rotary_pct=0.5,
        rotary_emb_base=500,
        **_TIED,
        **_LINEAR,
    ),
    "gptj-tied": case("gptj", n_inner=80, **_TIED),
    "granite-biases": case("granite", attention_bias=True, mlp_bias=True, **_TIED),
    "llama-biases": case("llama", attention_bias=True, mlp_bias=True, head_dim=10, **_TIED),
    "llama-stray-keys": case("llama", sliding_window=8, rope_scaling={"rope_type": "default"}),
    "llama-llama3": case("llama", rope_scaling={**_LLAMA3, **_ORIGINAL}),
    "llama-yarn": case("llama", rope_scaling={**_YARN, "attention_factor": 1.5, "truncate": False}),
    "llama-dynamic": case("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
    "mistral-head-dim": case("mistral", head_dim=24, sliding_window=None),
    "mixtral-head-dim": case("mixtral", head_dim=24, sliding_window=8, **_TIED, **_LINEAR),
    "mpt-scale": case(
        "mpt",
        hidden_size=72,
        num_attention_heads=6,
        layer_norm_epsilon=0.01,
        attn_config={"softmax_scale": 0.5, "clip_qkv": 1.0},
        **_UNTIED,
    ),
    "nemotron-biases": case("nemotron", attention_bias=True, mlp_bias=True, head_dim=24, **_TIED),
    "olmo-grouped": case(
        "olmo",
        clip_qkv=1.0,
        attention_bias=True,
        rope_scaling={"type": "linear", "factor": 2.0},
        **_GROUPED,
        **_TIED,
    ),
    "olmoe-grouped": case(
        "olmoe",
        clip_qkv=1.0,
        attention_bias=True,
        norm_topk_prob=True,
        rms_norm_eps=0.01,
        **_GROUPED,
        **_TIED,
    ),
    "opt-post-norm": case(
        "opt", do_layer_norm_before=False, word_embed_proj_dim=32, enable_bias=False, **_UNTIED
    ),
    "persimmon-gelu": case("persimmon", hidden_act="gelu", layer_norm_eps=0.05, **_TIED, **_LINEAR),
    "phi-grouped": case("phi", qk_layernorm=True, rope_theta=500.0, **_GROUPED, **_TIED),
    "phi3-partial": case("phi3", partial_rotary_factor=0.75, **_TIED),
    "phi3-longrope": case("phi3", sliding_window=None, **longrope()),
    "phi3-partial-longrope": case("phi3", partial_rotary_factor=0.75, **longrope(pairs=6)),
    "phimoe-longrope": case(
        "phimoe",
        attention_bias=True,
        lm_head_bias=True,
        router_jitter_noise=0.2,
        sliding_window=20,
        **_TIED,
        **longrope(short_mscale=1.1, long_mscale=1.3, **_ORIGINAL),
    ),
    "qwen2-windows": case(
        "qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1, head_dim=24
    ),
    # As Qwen's model cards have it: the original context is the config's own.
    "qwen2-yarn": case("qwen2", max_position_embeddings=64, rope_scaling=_YARN),
    "qwen2_moe-sparse": case(
        "qwen2_moe",
        qkv_bias=False,
        norm_topk_prob=True,
        mlp_only_layers=[0],
        use_sliding_window=True,
        sliding_window=8,
        max_window_layers=0,
        **_TIED,
    ),
    "stablelm-parallel": case(
        "stablelm", qk_layernorm=True, use_parallel_residual=True, use_qkv_bias=True, **_LINEAR
    ),
    "starcoder2-head-dim": case("starcoder2", head_dim=24, use_bias=False, **_UNTIED, **_LINEAR),
}

CASES = {**{name: case(name) for name in ARCHITECTURES}, **VARIANTS}
