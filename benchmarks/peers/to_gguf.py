"""Write a Llama checkpoint as a float16 GGUF file with no tokenizer, for llama.cpp."""

from __future__ import annotations

from pathlib import Path

import gguf
from transformers import AutoModelForCausalLM


def convert(model: str, path: Path) -> None:
    loaded = AutoModelForCausalLM.from_pretrained(model)
    config, writer = loaded.config, gguf.GGUFWriter(str(path), "llama")
    if config.model_type != "llama" or config.rope_scaling:
        raise SystemExit(
            f"{model} is no Llama with unscaled rope, which is all that this converts."
        )
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in loaded.named_parameters():
        tensor = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        tensor = tensor.half() if tensor.dim() > 1 else tensor.float()
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
