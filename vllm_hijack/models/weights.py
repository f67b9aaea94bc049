"""Changes to a checkpoint's tensors on their way into one of vLLM's classes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

Weights = Iterable[tuple[str, torch.Tensor]]
_HEAD = "lm_head.weight"


def load_through(model: Any, change: Callable[[Weights], Weights]) -> None:
    load = model.load_weights
    model.load_weights = lambda weights: load(change(weights))


def with_tied_head(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Offer the embedding as the head too, for a class that never ties them."""
    head = None
    for name, tensor in weights:
        if name == _HEAD or (head is None and name.endswith(("embed_tokens.weight", "wte.weight"))):
            head = tensor
        if name != _HEAD:
            yield name, tensor
    if head is not None:
        yield _HEAD, head


def into_head(head: Any, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Fill the head here, for a class whose loader skips it."""
    for name, tensor in weights:
        if name == _HEAD:
            head.weight_loader(head.weight, tensor)
        else:
            yield name, tensor


def into_logits_bias(model: Any, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Fill BART's `final_logits_bias`, which vLLM's class doesn't know."""
    for name, tensor in weights:
        if name == "final_logits_bias":
            model.lm_head.weight_loader(model.final_logits_bias, tensor.flatten())
        else:
            yield name, tensor


def with_heads_apart(heads: int, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Reorder GPTBigCode's projection from q, k, v of each head to all q, all k, all v."""
    for name, tensor in weights:
        if ".c_attn." in name:
            tensor = tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        yield name, tensor
