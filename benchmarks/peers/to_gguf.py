"""Write a Llama checkpoint as GGUF files, in llama.cpp's own quantisation: MODEL FOLDER TYPE..."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
from transformers import AutoModelForCausalLM, AutoTokenizer


def convert(model: str, folder: Path, kinds: Iterable[str]) -> None:
    """Each is `folder/KIND.gguf`."""
    _write(model, whole := folder / "F32.gguf")
    for kind in kinds:
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(bytes(whole), bytes(folder / f"{kind}.gguf"), settings):
            raise SystemExit(f"llama.cpp can't write {kind}.")
    whole.unlink()


def _write(model: str, path: Path) -> None:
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
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(model))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in loaded.named_parameters():
        tensor = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """SmolLM's kind."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3 if token in special else 1 for token in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
