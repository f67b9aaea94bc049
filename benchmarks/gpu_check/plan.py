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
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {**_WINDOWS, "query_pre_attn_scalar": 48},
    "mixtral": _EXPERTS,
    "gpt_oss": {**_WINDOWS, **_EXPERTS},
    "ministral": _WINDOWS,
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
_RUNS: dict[str, Any] = {
    "batches": ([1, 4], [1, 64]),
    "prompt_tokens": (8, 128),  # so the larger batch's prompts are one step of 8,192 tokens
    "new_tokens": (8, 64),
    "blocks": (64, None),  # a tiny model would fill a GPU with millions
    "rounds": (1, 3),
    "copied_bytes": (1 << 20, 1 << 28),
}


def benchmark(rehearse: bool, layers: int) -> dict[str, Any]:
    own = 0 if rehearse else 1
    config = {name: both[own] for name, both in _SHAPE.items()}
    config.update(model_type="llama", architectures=["LlamaForCausalLM"])
    config["num_hidden_layers"] = (1, layers)[own]
    return {"config": config, **{name: both[own] for name, both in _RUNS.items()}}
