"""A GGUF file as transformers would hold its model: a config, and tensors under its names.

transformers' own reader drops rope scaling and other settings that change a model's answers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from vllm_hijack.checkpoint.quantised.gguf_blocks import READERS
from vllm_hijack.checkpoint.quantised.gguf_header import Header
from vllm_hijack.checkpoint.quantised.stored import Source, Stored
from vllm_hijack.core.errors import shorten, some

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_SIDES = ("gate", "up", "down")
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{side}": f"mlp.{side}_proj" for side in _SIDES},
    **{f"ffn_{side}_shexp": f"mlp.shared_expert.{side}_proj" for side in _SIDES},
    **{f"ffn_{side}_exps": f"mlp.experts.{{}}.{side}_proj" for side in _SIDES},
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_FACTORS = "rope_freqs.weight"


class _Family(NamedTuple):
    model_type: str
    architecture: str
    #: Beside `_IN_LAYER` and `_KEYS`.
    names: dict[str, str] = {}  # noqa: RUF012
    keys: dict[str, str] = {}  # noqa: RUF012


_FAMILIES = {
    "llama": _Family("llama", "LlamaForCausalLM"),
    "qwen2": _Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": _Family("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3": _Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": _Family("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gemma3": _Family(
        *("gemma3_text", "Gemma3ForCausalLM"),
        names={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        keys={
            "attention.sliding_window": "sliding_window",
            "rope.freq_base_swa": "rope_local_base_freq",
        },
    ),
}
_MIXTRAL = _Family(
    *("mixtral", "MixtralForCausalLM"),
    names={
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{s}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for s, n in zip(_SIDES, "132")},
    },
    keys={"expert_count": "num_local_experts"},
)


class File(Header):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._kind = self.values.get("general.architecture")
        if self._kind not in _FAMILIES:
            raise self.refusal(f"the architecture {shorten(self._kind)}", ", ".join(_FAMILIES))
        if self.values.get("split.count", 1) > 1:
            raise self.refusal("only a part of its model", "all of it, by llama-gguf-split --merge")
        if types := {own.tensor_type.name for own in self.entries.values()} - {*_PLAIN, *READERS}:
            raise self.refusal(f"tensors in {some(sorted(types))}", ", ".join(READERS))
        is_mixtral = self._kind == "llama" and self.values.get("llama.expert_count")
        self._family = _MIXTRAL if is_mixtral else _FAMILIES[self._kind]

    @contextmanager
    def config_folder(self) -> Iterator[str]:
        """A folder with the config.json that the file stands for."""
        try:
            settings = {**self._settings(), "model_type": self._family.model_type}
        except KeyError as error:
            raise self.refusal(f"no {error}", "it") from None
        except (TypeError, ZeroDivisionError) as error:
            raise self.refusal(f"sizes that are no counts ({error})", "a whole header") from None
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            yield folder

    def _settings(self) -> dict[str, Any]:
        prefix, family = f"{self._kind}.", self._family
        left = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        if listed := [key for key, own in left.items() if not isinstance(own, (int, float, str))]:
            raise self.refusal(f"a list for {prefix}{listed[0]}", "one value for all layers")
        keys = {**_KEYS, **family.keys}
        settings = {name: left.pop(key) for key, name in keys.items() if key in left}
        usual = settings["hidden_size"] // settings["num_attention_heads"]
        size, bias = left.pop("attention.key_length", usual), "blk.0.attn_q.bias" in self.entries
        scaling = self._rope_scaling(left, size, settings.setdefault("rope_theta", 10000.0))
        same = {"attention.value_length": size, "rope.dimension_count": size}
        for key, value in left.items():
            if (
                value
                and value != same.get(key)
                and key not in ("vocab_size", "rope.scaling.finetuned")
            ):
                raise self.refusal(f"{prefix}{key}={shorten(value)}", "no such setting")
        if self._kind == "gemma3":  # the file doesn't say, and only the 27B model differs
            settings["query_pre_attn_scalar"] = (
                usual if settings["num_hidden_layers"] == 62 else size
            )
        return {
            **settings,
            **{
                f"{own}_token_id": self.values.get(f"tokenizer.ggml.{own}_token_id")
                for own in ("bos", "eos")
            },
            **({"attention_bias": bias} if self._kind == "llama" else {}),
            **({"norm_topk_prob": True} if self._kind == "qwen3moe" else {}),
            "architectures": [family.architecture],
            "head_dim": size,
            "pad_token_id": None,
            "rope_scaling": scaling,
            "tie_word_embeddings": "output.weight" not in self.entries,
            "torch_dtype": "bfloat16",
            "vocab_size": int(self.entries["token_embd.weight"].shape[1]),
        }

    def _rope_scaling(self, left: dict[str, Any], size: int, theta: float) -> dict[str, Any] | None:
        kind, factor = left.pop("rope.scaling.type", "none"), left.pop("rope.scaling.factor", 1.0)
        length = left.pop("rope.scaling.original_context_length", None)
        if kind not in ("none", "linear", "yarn"):
            raise self.refusal(f"rope scaling of type {shorten(kind)}", "linear or yarn")
        if kind != "none":
            trained = {"original_max_position_embeddings": length} if kind == "yarn" else {}
            return {"rope_type": kind, "factor": factor, **trained}
        if _FACTORS not in self.entries:
            return None
        # The file has only the divisor of each frequency. Llama 3's rule must give them back.
        divisors = self._read(self.entries[_FACTORS]).double()
        turns, factor = (
            8192 / (2 * torch.pi * theta ** (torch.arange(0, size, 2) / size)),
            float(divisors.max()),
        )
        kept = ((turns.double() - 1) / 3).clamp(0, 1)
        if kept.shape != divisors.shape or not divisors.allclose(
            1 / (kept + (1 - kept) / factor), 1e-4
        ):
            raise self.refusal(f"{_FACTORS} by another rule than Llama 3's", "that rule")
        bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        return {
            "rope_type": "llama3",
            "factor": factor,
            "original_max_position_embeddings": 8192,
            **bounds,
        }

    def _read(self, own: Any) -> Tensor:
        # Not through the reader's map of the file, whose pages would stay resident.
        data = torch.from_numpy(
            np.fromfile(self.path, np.uint8, own.n_bytes, offset=own.data_offset)
        )
        shape, kind = [int(size) for size in reversed(own.shape)], own.tensor_type
        if kind.name in _PLAIN:
            return data.view(_PLAIN[kind.name]).view(shape)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks, read = data.view(-1, shape[-1] // weights, size), READERS[kind.name]
        return Stored.of(Source(len(blocks), shape[-1], lambda rows: read(blocks[rows]))).view(
            shape
        )

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        names, size = {**_IN_LAYER, **self._family.names}, self._settings()["head_dim"]
        for stored, own in self.entries.items():
            if stored == _FACTORS:
                continue
            found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", stored)
            module = found and (names if found[1] else _ENDS).get(found[2])
            if not (found and module):
                raise self.refusal(f"the tensor {shorten(stored)}", "no such tensor")
            name = f"model.layers.{found[1]}." * bool(found[1]) + f"{module}.{found[3]}"
            tensor = self._read(own)
            if self._kind == "llama" and found[2] in ("attn_q", "attn_k"):
                # llama.cpp rotates neighbours, and transformers the halves of a head.
                tensor = tensor.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
            elif self._kind == "gemma3" and found[2].endswith("norm"):
                tensor = tensor - 1
            elif found[2] == "ffn_gate_inp_shexp":
                tensor = tensor.view(1, -1)
            if "{}" in name:
                yield from ((name.format(n), expert) for n, expert in enumerate(tensor.unbind()))
            else:
                yield name, tensor
