"""vLLM's layers, made the same way on every release."""

from __future__ import annotations

import copy
import inspect
from typing import Any


def activation(name: str, quant_config: Any, width: int) -> Any:
    """Until 0.6.4, a quantised model's activation may have scales of its own."""
    from vllm.model_executor.layers.activation import get_act_fn

    scaled = hasattr(quant_config, "get_scaled_act_names")
    return get_act_fn(name, quant_config, width) if scaled else get_act_fn(name)


def splits_in_thirds(attention: Any) -> bool:
    """Whether a class takes as many keys as queries from its projection, as OLMo 2's until 0.8."""
    return "chunk" in inspect.unwrap(attention.forward).__code__.co_names


def is_plain_norm(norm: Any) -> bool:
    """Whether an RMS norm has one row of weights, and takes its variance over all of that row."""
    own = vars(norm)
    weighs = own.get("has_weight", True) and norm.weight.dim() == 1
    return weighs and not own.get("variance_size_override")


def method_of(embedding: Any) -> Any:
    """What multiplies by an embedding's or a head's matrix. 0.8 renamed it."""
    return getattr(embedding, "linear_method", None) or embedding.quant_method


def set_method(layer: Any, method: Any) -> None:
    """Give a linear layer, an embedding or a layer of experts another way to use its weights."""
    layer._modules.pop("quant_method", None)  # that of experts is a module
    vars(layer)["linear_method" if "linear_method" in vars(layer) else "quant_method"] = method


def gathers_to_all(logits_processor: Any) -> bool:
    """Whether every rank gets the logits, as where each runs an engine of its own."""
    own = vars(logits_processor)
    return own.get("use_all_gather", not own.get("use_gather", True))


def with_query_and_key(*settings: Any) -> Any:
    """vLLM's rotary embedding. Where a vendor's takes both in one tensor, it runs in PyTorch."""
    from vllm.model_executor.layers.rotary_embedding import get_rope

    rotary = get_rope(*settings)
    for method in (rotary.forward, getattr(rotary, "_forward_method", rotary.forward)):
        taken = inspect.signature(method).parameters
        if not ("key" in taken or any(own.kind is own.VAR_POSITIONAL for own in taken.values())):
            rotary = copy.copy(rotary)  # the vendor's own classes may share this one
            rotary.forward = rotary.forward_native
            break
    return rotary
