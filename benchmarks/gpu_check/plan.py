"""The models that the check runs, and the benchmark's sizes."""

from __future__ import annotations

from typing import Any

TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
}
_WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LINEAR = {
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 16},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 16},
    "layer_types": ["linear_attention", "full_attention"],
}
#: These need transformers 5 beside vLLM too.
NEWER: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {**_LINEAR, **_ROUTED, "shared_expert_intermediate_size": 64},
    "qwen3_next": {**_LINEAR, **_ROUTED, "shared_expert_intermediate_size": 64},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_state": 16},
    "minimax_m2": _EXPERTS,
    "gemma4_text": {
        **_WINDOWS,
        **{"global_head_dim": 128, "vocab_size_per_layer_input": 256},
        "hidden_size_per_layer_input": 16,
    },
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {**_WINDOWS, "query_pre_attn_scalar": 48},
    "mixtral": _EXPERTS,
    "gpt_oss": {**_WINDOWS, **_EXPERTS},
    "ministral": _WINDOWS,
    "qwen3_moe": _ROUTED,
    "olmo2": {},
    **NEWER,
}
LAYERS = 32
# Each has a rehearsal's value, and then the real one. The shape is Llama 8B's.
_SHAPE: dict[str, Any] = {
    "vocab_size": (256, 128256),
    "hidden_size": (64, 4096),
    "intermediate_size": (96, 14336),
    "num_attention_heads": (4, 32),
    "num_key_value_heads": (2, 8),
    "max_position_embeddings": (32, 8192),
}
#: That of Qwen3.5-0.8B.
_HYBRID: dict[str, Any] = {
    "vocab_size": (256, 248320),
    "hidden_size": (64, 1024),
    "intermediate_size": (96, 3584),
    "num_hidden_layers": (4, 24),
    "num_attention_heads": (2, 8),
    "num_key_value_heads": (2, 2),
    "linear_num_key_heads": (1, 16),
    "linear_num_value_heads": (1, 16),
    "max_position_embeddings": (16, 2048),
}
_RUNS: dict[str, Any] = {
    "prompt_tokens": (8, 128),  # so the larger batch's prompts are one step of 8,192 tokens
    "new_tokens": (8, 64),
    "blocks": (64, None),  # a tiny model would fill a GPU with millions
    "rounds": (1, 3),
}


def _pick(sizes: dict[str, Any], rehearse: bool) -> dict[str, Any]:
    return {name: both[0 if rehearse else 1] for name, both in sizes.items()}


def dense(rehearse: bool, layers: int) -> dict[str, Any]:
    config = _pick({**_SHAPE, "num_hidden_layers": (1, layers)}, rehearse)
    config.update(model_type="llama", architectures=["LlamaForCausalLM"])
    own = {"batches": ([1, 4], [1, 64]), "copied_bytes": (1 << 20, 1 << 28)}
    return {"config": config, **_pick({**_RUNS, **own}, rehearse)}


def hybrid(rehearse: bool) -> dict[str, Any]:
    config = {**_pick(_HYBRID, rehearse), "tie_word_embeddings": True}
    config.update(model_type="qwen3_5_text", architectures=["Qwen3_5ForCausalLM"])
    return {"config": config, **_pick({**_RUNS, "batches": ([2], [16])}, rehearse)}
