"""Tiny Qwen3 and Gemma 3 checkpoints, with the keys and tensor names of the published ones."""

import json
import shutil
from pathlib import Path

from support.checkpoints import VOCABULARY, edit_json, save_random

WINDOW = 12
_SIZES = {"hidden_size": 48, "intermediate_size": 96, "head_dim": 32, "vocab_size": VOCABULARY}

#: Qwen3-0.6B's config.json, but for the sizes.
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "max_position_embeddings": 40960,
    "max_window_layers": 2,
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-06,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.51.0",
    "use_cache": True,
    "use_sliding_window": False,
    **_SIZES,
}

#: Gemma 3 1B's, with a shorter pattern.
GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "cache_implementation": "hybrid",
    "eos_token_id": [1, 106],
    "final_logit_softcapping": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 32768,
    "model_type": "gemma3_text",
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 20,
    "rms_norm_eps": 1e-06,
    "rope_local_base_freq": 100,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "torch_dtype": "bfloat16",
    **_SIZES,
}

#: Gemma 3 4B's. Its `text_config` leaves heads, thetas, pattern and dtype to the defaults.
GEMMA3_VISION = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "eos_token_id": [1, 106],
    "image_token_index": 262144,
    "mm_tokens_per_image": 4,
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": WINDOW,
        **_SIZES,
    },
    "torch_dtype": "bfloat16",
    "vision_config": {
        "hidden_size": 16,
        "image_size": 28,
        "intermediate_size": 16,
        "model_type": "siglip_vision_model",
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "patch_size": 14,
        "vision_use_head": False,
    },
}


def save(folder, config, **changes):
    """Random float32 weights, under a config.json that has exactly these keys."""
    import torch
    import transformers

    text = json.dumps({**config, **changes})
    torch.manual_seed(0)
    model_class = getattr(transformers, config["architectures"][0])
    save_random(folder, model_class(model_class.config_class(**json.loads(text))))
    Path(folder, "config.json").write_text(text)
    return str(folder)


def variant(folder, source, tensors=None, **keys):
    """A copy of a checkpoint. `tensors` takes its tensors by name, and returns the copy's."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    if tensors:
        [path] = Path(folder).glob("*.safetensors")
        changed = {name: x.contiguous().clone() for name, x in tensors(load_file(path)).items()}
        save_file(changed, path, {"format": "pt"})
    return edit_json(folder, **keys) if keys else str(folder)
