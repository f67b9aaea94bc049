"""What tells one dense decoder from another. What the blocks can't compute is refused here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

from torch import nn

from vllm_hijack.core.errors import UnsupportedError

from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.rotary_embedding import get_rope

_GATES = {
    "silu": SiluAndMul,
    "swish": SiluAndMul,
    "gelu": GeluAndMul,
    "gelu_new": partial(GeluAndMul, "tanh"),
    "gelu_pytorch_tanh": partial(GeluAndMul, "tanh"),
}


def cannot_compute(setting: str) -> UnsupportedError:
    return UnsupportedError(
        f"The native class can't compute {setting}, which the model's config asks for. Set "
        "VLLM_HIJACK_ROUTE=transformers to try transformers' class."
    )


def gate(name: str) -> Callable[[], nn.Module]:
    """vLLM's gated activation for one of transformers' names."""
    if name not in _GATES:
        raise cannot_compute(f"the activation {name!r}")
    return _GATES[name]


def sliding_layers(config: Any) -> list[bool]:
    """For each layer, whether `layer_types` gives it the window."""
    kinds = config.layer_types
    if len(kinds) != config.num_hidden_layers:
        raise UnsupportedError(
            f"The config has {len(kinds)} layer_types for {config.num_hidden_layers} layers. Give "
            "one for each."
        )
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise cannot_compute(f"layer_types={sorted(unknown)}")
    return [kind == "sliding_attention" for kind in kinds]


def rope(config: Any, length: int, theta: float, scaling: Any = None) -> Callable[[], nn.Module]:
    """What makes the rotary embedding that transformers would, for positions below `length`."""
    kind = scaling.get("rope_type", scaling.get("type")) if scaling else "default"
    if kind == "default":
        scaling = None
    elif kind == "linear":
        scaling = {"factor": float(scaling["factor"])}
        length = math.ceil(length / scaling["factor"])  # vLLM multiplies it by the factor
    elif kind == "yarn":
        scaling = _yarn(scaling, config.max_position_embeddings, length)
    elif kind != "llama3":  # the others depend on each sequence's length
        raise cannot_compute(f"rope_scaling of type {kind!r}")
    if scaling:  # some releases read one key, and some the other
        scaling = {**scaling, "type": kind, "rope_type": kind}
    return partial(get_rope, config.head_dim, config.head_dim, length, theta, rope_scaling=scaling)


def _yarn(scaling: dict[str, Any], context: int, length: int) -> dict[str, Any]:
    """transformers' settings for YaRN, as vLLM spells them."""
    factor = scaling["factor"]
    original = scaling.get("original_max_position_embeddings") or context
    if not scaling.get("truncate", True):
        raise cannot_compute("YaRN with truncate=false")
    if length > original * factor:
        raise UnsupportedError(
            f"The model's YaRN reaches {int(original * factor)} tokens, not {length}. Lower "
            "max_model_len, or raise the factor in rope_scaling."
        )

    def magnitude(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted = scaling.get("attention_factor")
    if wanted is None:
        above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
        wanted = magnitude(above) / magnitude(below) if above and below else magnitude()
    return {
        "factor": factor,
        "original_max_position_embeddings": original,
        "attn_factor": wanted / magnitude(),
        **{key: scaling[key] for key in ("beta_fast", "beta_slow") if scaling.get(key)},
    }


@dataclass(frozen=True)
class LayerSpec:
    rope: Callable[[], nn.Module]
    #: How many tokens a query sees, itself included. None is all of them.
    window: int | None = None


@dataclass(frozen=True)
class Spec:
    #: It gives the sizes, under Llama's names, and `tie_word_embeddings`.
    config: Any
    layers: Sequence[LayerSpec]
    #: Takes a width. Its norm takes an optional residual, as vLLM's RMSNorm does.
    norm: Callable[[int], nn.Module]
    gate: Callable[[], nn.Module]
    attention_scale: float
    attention_bias: bool = False
    #: A norm on each head of query and key, before the rotation.
    head_norms: bool = False
    #: A norm after attention and after the MLP, as well as before them.
    output_norms: bool = False
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
