"""Config classes for a transformers that is older than these models."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, PretrainedConfig

from vllm_hijack.models.windows import layer_types


class _WithDefaults(PretrainedConfig):
    #: A config.json may leave out any key that has its default, and Gemma 3's leave out most.
    defaults: ClassVar[dict[str, Any]]
    layer_types: list[str]

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"rope_scaling": None, **self.defaults, **settings})
        self.layer_types = layer_types(self)


class Qwen3Config(_WithDefaults):
    model_type = "qwen3"
    defaults: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "head_dim": 128,
        "hidden_act": "silu",
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "sliding_window": 4096,
        "tie_word_embeddings": False,
        "use_sliding_window": False,
        "vocab_size": 151_936,
    }

    def __init__(self, **settings: Any) -> None:
        if not settings.get("use_sliding_window"):
            settings["sliding_window"] = None
        super().__init__(**settings)
        self.num_key_value_heads: int = self.num_key_value_heads or self.num_attention_heads


class Qwen3MoeConfig(Qwen3Config):
    model_type = "qwen3_moe"
    defaults: ClassVar[dict[str, Any]] = {
        **Qwen3Config.defaults,
        "decoder_sparse_step": 1,
        "head_dim": None,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "layer_types": None,
        "mlp_only_layers": None,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    }


class Gemma3TextConfig(_WithDefaults):
    model_type = "gemma3_text"
    defaults: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "final_logit_softcapping": None,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "pad_token_id": 0,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "rope_local_base_freq": 10_000.0,
        "rope_theta": 1_000_000.0,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
    }


class Gemma3Config(PretrainedConfig):
    model_type = "gemma3"

    def __init__(self, text_config: dict[str, Any] | None = None, **settings: Any) -> None:
        self.text_config = Gemma3TextConfig(**text_config or {})
        super().__init__(**settings)


@contextmanager
def lent_to_transformers() -> Iterator[None]:
    """Let AutoConfig find these classes for a while, where it has none of its own or the user's."""
    classes = (Qwen3Config, Qwen3MoeConfig, Gemma3TextConfig, Gemma3Config)
    lent = [config for config in classes if config.model_type not in CONFIG_MAPPING]
    for config in lent:
        CONFIG_MAPPING.register(config.model_type, config)
    try:
        yield
    finally:
        for config in lent:
            del CONFIG_MAPPING._extra_content[config.model_type]
