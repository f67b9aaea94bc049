"""Rotary tables from transformers' own frequencies.

Half of vLLM's classes drop `rope_scaling`, and the others read only some of its keys.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_hijack import Capability, layer
from vllm_hijack.core.errors import UnsupportedError

from vllm.model_executor.layers.rotary_embedding import (
    DynamicNTKScalingRotaryEmbedding,
    LinearScalingRotaryEmbedding,
    Llama3RotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

# The models of transformers that take their frequencies from `ROPE_INIT_FUNCTIONS`.
_MODEL_TYPES = {
    "cohere", "falcon", "gemma", "gemma2", "gpt_neox", "granite", "granitemoe", "llama", "mistral",
    "mixtral", "olmo", "olmoe", "persimmon", "phi", "phi3", "phimoe", "qwen2", "qwen2_moe",
    "stablelm", "starcoder2",
}  # fmt: skip

# The kinds that vLLM computes as transformers does.
_RIGHT = {
    RotaryEmbedding: "default",
    LinearScalingRotaryEmbedding: "linear",
    Llama3RotaryEmbedding: "llama3",
}


def kind_of(config: Any) -> str | None:
    """The kind of scaling, as transformers names it, or None where vLLM's table is to stay."""
    if config.model_type not in _MODEL_TYPES or not hasattr(config, "rope_theta"):
        return None
    scaling = getattr(config, "rope_scaling", None) or {}
    if not {"attn_factor", "extrapolation_factor"}.isdisjoint(scaling):  # only vLLM reads these
        return None
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return "longrope" if kind == "su" else kind


def fixed_up_to(config: Any) -> float:
    """The length past which this module's tables follow each sequence's length."""
    return _original_context(config) if _follows_lengths() else float("inf")


def stays_vllms(model_config: Any) -> bool:
    """Whether frequencies that depend on the length are left to vLLM, whose runner is in use.

    Following each sequence takes work on the host at every step, which a CUDA graph would skip.
    """
    config = model_config.hf_text_config
    if _follows_lengths() or model_config.max_model_len <= _original_context(config):
        return False
    if config.model_type == "phi3" and getattr(config, "partial_rotary_factor", 1) != 1:
        raise _too_long(model_config)
    return True


def _follows_lengths() -> bool:
    return layer.active_profile().supports(Capability.PORTABLE_RUNTIME)


def _too_long(model_config: Any) -> UnsupportedError:
    config = model_config.hf_text_config
    limit = _original_context(config)
    return UnsupportedError(
        f"On this profile, vLLM's class for {model_config.model} can't compute its "
        f"{kind_of(config)} rope_scaling past {limit} tokens. Set max_model_len={limit}."
    )


def _original_context(config: Any) -> float:
    """The length past which the frequencies depend on how long a sequence is."""
    kind = kind_of(config)
    if kind == "longrope":
        return getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return config.max_position_embeddings if kind == "dynamic" else float("inf")


def table(config: Any, positions: torch.Tensor, length: int) -> torch.Tensor:
    """Cosines, then sines, for these positions of a sequence that has `length` tokens."""
    kind, scaling = kind_of(config), getattr(config, "rope_scaling", None) or {}
    reach = "long" if length > fixed_up_to(config) else "short"
    # transformers 4.45 ignores LongRoPE's `length` and YaRN's original context, so spell them out.
    config = copy.copy(config)
    if kind == "longrope":
        factors = scaling[f"{reach}_factor"]
        config.rope_scaling = {**scaling, "short_factor": factors, "long_factor": factors}
    elif kind == "yarn":
        config.max_position_embeddings = scaling["original_max_position_embeddings"]
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, positions.device, length)
    scale = scaling.get(f"{reach}_mscale") or scale  # PhiMoE's
    angles = torch.outer(positions.float(), frequencies)
    return torch.cat((angles.cos(), angles.sin()), -1) * scale


class TableRotary(RotaryEmbedding):
    """vLLM's plain lookup, in a table made here."""

    def __init__(self, config: Any, head_size: int, is_neox_style: bool, rows: int) -> None:
        self.config = config
        self._rows = torch.arange(rows)
        width = table(config, self._rows[:1], 1).shape[-1]
        dtype = torch.get_default_dtype()
        super().__init__(head_size, width, rows, config.rope_theta, is_neox_style, dtype)

    def _compute_cos_sin_cache(self) -> torch.Tensor:
        return table(self.config, self._rows, 1)

    def follow_lengths(self, model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Before a forward, make a table of this step's tokens, each by its sequence's length.

        vLLM goes by the longest sequence of the batch, so one request changes another's result.
        """
        step, positions = kwargs["attn_metadata"], kwargs["positions"]
        sequences = zip(positions.split(step.query_lens), step.seq_lens)
        rows = torch.cat([table(self.config, own, length) for own, length in sequences])
        self.cos_sin_cache = rows.to(self.dtype)
        return args, {**kwargs, "positions": torch.arange(len(rows), device=positions.device)}


def set_rotary(model: torch.nn.Module, model_config: Any) -> None:
    """Replace the model's rotary embedding, unless it is the one that its config asks for."""
    config, length = model_config.hf_text_config, model_config.max_model_len
    owners: list[Any] = [module for module in model.modules() if hasattr(module, "rotary_emb")]
    if not owners or kind_of(config) not in ROPE_INIT_FUNCTIONS:
        return
    stock, head_size = owners[0].rotary_emb, model_config.get_head_size()
    if stays_vllms(model_config):
        if isinstance(stock, (DynamicNTKScalingRotaryEmbedding, Phi3LongRoPEScaledRotaryEmbedding)):
            return
        raise _too_long(model_config)
    width = int(head_size * getattr(config, "partial_rotary_factor", 1))
    if (
        _RIGHT.get(type(stock)) == kind_of(config)
        and (stock.head_size, stock.rotary_dim, stock.base) == (head_size, width, config.rope_theta)
        and len(stock.cos_sin_cache) >= length
    ):
        return
    varies = length > fixed_up_to(config)
    rows = 1 if varies else max(length, config.max_position_embeddings)
    rotary = TableRotary(config, head_size, getattr(stock, "is_neox_style", True), rows)
    for owner in owners:
        owner.rotary_emb = rotary
    if varies:
        model.register_forward_pre_hook(rotary.follow_lengths, with_kwargs=True)
