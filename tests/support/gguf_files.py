"""Write a tiny checkpoint as a GGUF file. The gguf package also says what its blocks stand for."""

import itertools
import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from support.native import variant

#: By type, where a block has its float16 scales. The package can't write these, so they are random.
_HALVES = {
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)},
    **{"IQ4_NL": (0,), "IQ4_XS": (0,), "IQ2_XXS": (0,)},
}
TYPES = ("F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *list(_HALVES)[:-1])
#: By model type, GGUF's architecture, and one with the same names that the oldest package knows.
_KINDS = {
    **dict.fromkeys(("llama", "mixtral"), ("llama", "LLAMA")),
    **{name: (name.replace("_", ""), "QWEN2MOE") for name in ("qwen2_moe", "qwen3_moe")},
    **{name: (name, "QWEN2") for name in ("qwen2", "qwen3")},
    "gemma3_text": ("gemma3", "GEMMA2"),
}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    **dict.fromkeys(("attention.key_length", "attention.value_length"), "head_dim"),
    "attention.sliding_window": "sliding_window",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "vocab_size": "vocab_size",
}


def _stored(weight, name, chance):
    """The blocks, and the weights that they stand for."""
    kind = gguf.GGMLQuantizationType[name]
    if name not in _HALVES:
        blocks = gguf.quants.quantize(weight, kind)
        return blocks, gguf.quants.dequantize(blocks, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = chance.integers(0, 256, (weight.size // weights, size), np.uint8)
    halves, places = blocks.view(np.float16), [own // 2 for own in _HALVES[name]]
    halves[:, places] = chance.uniform(0.5, 1, (len(blocks), len(places)))
    halves[:, places] *= weight.std() / np.sqrt(
        np.square(gguf.quants.dequantize(blocks, kind)).mean()
    )
    blocks = blocks.reshape(*weight.shape[:-1], -1)
    return blocks, gguf.quants.dequantize(blocks, kind)


def _describe(writer, kind, config):
    config["num_experts"] = config.get("num_experts") or config.get("num_local_experts")
    for key, name in {**_SIZES, "expert_count": "num_experts"}.items():
        if config.get(name) and (name != "sliding_window" or kind == "gemma3"):
            writer.add_uint32(f"{kind}.{key}", config[name])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "llama3":
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS as ROPES

        plain, scaled = (
            ROPES[own](AutoConfig.for_model(**config), "cpu")[0] for own in ("default", "llama3")
        )
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    elif scaling:
        writer.add_string(f"{kind}.rope.scaling.type", scaling["rope_type"])
        writer.add_rope_scaling_factor(scaling["factor"])
        if length := scaling.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(length)


def save(folder, source, types=TYPES, edit=None):
    """The file, and the plain checkpoint's folder. Matrices take the `types` in turn."""
    config, meant = json.loads(Path(source, "config.json").read_text()), {}
    (kind, like), path = _KINDS[config["model_type"]], folder / "model.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    writer, turns, chance = (
        gguf.GGUFWriter(path, kind),
        itertools.cycle(types),
        np.random.default_rng(0),
    )
    _describe(writer, kind, config)
    names, stacks = gguf.get_tensor_name_map(gguf.MODEL_ARCH[like], 9), {}
    tensors = load_file(Path(source, "model.safetensors"))
    for name in tensors:
        stacks.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(name)
    for name, members in stacks.items():
        own = np.stack([tensors[member].numpy() for member in members])
        own = own if len(members) > 1 else own[0]
        order = np.arange(len(own))
        if kind == "llama" and re.search("[qk]_proj", name):
            order = (
                order.reshape(-1, 2, config["hidden_size"] // config["num_attention_heads"] // 2)
                .swapaxes(1, 2)
                .flatten()
            )
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if side := re.search(r"(\d+)\.block_sparse_moe\.experts\.w(\d)", name):
            stored = f"blk.{side[1]}.ffn_{('gate', 'down', 'up')[int(side[2]) - 1]}_exps.weight"
        stored = stored or re.sub(r"model\.layers(\.\d+\.)self_attn\.", r"blk\1attn_", name)
        if own.ndim == 1 or "gate_inp" in stored:
            whole = own[order] + (kind == "gemma3")
            writer.add_tensor(stored, whole[0] if "inp_shexp" in stored else whole)
        else:
            blocks, weights = _stored(own[order], chosen := next(turns), chance)
            writer.add_tensor(stored, blocks, raw_dtype=gguf.GGMLQuantizationType[chosen])
            own = weights[order.argsort()]
        meant.update(zip(members, torch.tensor(own if len(members) > 1 else own[None])))
    if edit:
        edit(writer)
    if "tokenizer.ggml.model" not in writer.kv_data[0]:
        writer.add_tokenizer_model("no_vocab")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path), variant(folder / "meant", source, lambda _: meant)


def add_tokenizer(tokenizer, way, writer):
    """For `save`'s `edit`. `way` is the file's name for how this tokenizer splits a text."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    marks = {n: 3 if own.special else 4 for n, own in tokenizer.added_tokens_decoder.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(way)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([marks.get(token, 1) for token in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def dequantised(folder, source, path):
    """The plain checkpoint that a Qwen2's file stands for."""
    names, reader = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 9), gguf.GGUFReader(path)
    stored = {own.name: gguf.quants.dequantize(own.data, own.tensor_type) for own in reader.tensors}

    def change(old):
        return {
            name: torch.tensor(stored[names.get_name(name, (".weight", ".bias"))]) for name in old
        }

    return variant(folder, source, change)


_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
_EXPERTS = {**_WIDE, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
#: For `tiny`, by model type. Blocks need rows of 256.
MODELS = {
    "llama": {
        **_WIDE,
        "num_hidden_layers": 2,
        "max_position_embeddings": 16384,
        "rope_scaling": {**_LLAMA_3, "original_max_position_embeddings": 8192},
    },
    "mixtral": {**_WIDE, "num_local_experts": 3},
    "qwen2": {**_WIDE, "rope_scaling": _YARN, "tie_word_embeddings": True},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 256},
    "qwen3": {**_WIDE, "head_dim": 128},
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True},
    "gemma3_text": {
        **_WIDE,
        **{
            "num_hidden_layers": 6,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 8,
        },
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
