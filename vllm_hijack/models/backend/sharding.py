"""Linear layers on vLLM's kernel, split between ranks as the model's own plan says."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

# A "local" layer leaves its sum to a later "gather". Summing at once gives the same result.
_STYLES = {
    "colwise": "colwise",
    "local_colwise": "colwise",
    "colwise_rep": "colwise_rep",
    "rowwise": "rowwise",
    "local_rowwise": "rowwise",
    "rowwise_rep": "rowwise_rep",
}
_KERNEL = UnquantizedLinearMethod()


class Linear(nn.Linear):
    """One rank's part of a linear layer. A "_rep" style takes and gives whole tensors."""

    style = "whole"
    rank = 0
    ranks = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.style == "rowwise_rep":
            x = x.chunk(self.ranks, -1)[self.rank]
        if self.style.startswith("rowwise"):
            return self.reduce(_KERNEL.apply(self, x, None if self.rank else self.bias))
        y = _KERNEL.apply(self, x, self.bias)
        return self.gather(y) if self.style == "colwise_rep" else y

    def reduce(self, y: torch.Tensor) -> torch.Tensor:
        return tensor_model_parallel_all_reduce(y)

    def gather(self, y: torch.Tensor) -> torch.Tensor:
        return tensor_model_parallel_all_gather(y)

    def whole_shape(self, name: str) -> list[int]:
        return [self.out_features, self.in_features] if name == "weight" else [self.out_features]

    def part_of(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of the weight or the bias."""
        if self.style.startswith("colwise"):
            return whole.chunk(self.ranks, 0)[self.rank]
        return whole.chunk(self.ranks, 1)[self.rank] if name == "weight" else whole


class LoneLinear(Linear):
    """The shapes of `Linear`, where there are no other ranks to ask."""

    def reduce(self, y: torch.Tensor) -> torch.Tensor:
        return y

    def gather(self, y: torch.Tensor) -> torch.Tensor:
        return torch.cat([y] * self.ranks, -1)


def declared_splits(model: Any) -> list[tuple[str, str]]:
    """The entries of the model's plan that split a linear layer, as regular expressions."""
    plan = {}
    for name, module in model.named_modules():
        if hasattr(module, "base_model") and module.base_model is module:
            declared = getattr(module.config, "base_model_tp_plan", None) or {}
            plan.update({f"{name}.{key}".lstrip("."): style for key, style in declared.items()})
    if not plan:
        return []
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        plan.update(type(model)._tp_plan or {})
    return [
        (re.escape(key).replace(r"\*", r"\d+"), _STYLES[style])
        for key, style in plan.items()
        if style in _STYLES
    ]


def style_of(name: str, splits: Iterable[tuple[str, str]]) -> str | None:
    return next((style for key, style in splits if re.fullmatch(key, name)), None)


def split(
    model: nn.Module,
    splits: Iterable[tuple[str, str]] = (),
    rank: int = 0,
    ranks: int = 1,
    kind: type[Linear] = Linear,
) -> None:
    """Convert an empty model's plain linear layers. All else stays whole on every rank."""
    for name, module in model.named_modules():
        if type(module) is not nn.Linear:
            continue
        layer: Any = module
        layer.__class__ = kind
        if not (style := style_of(name, splits)):
            continue
        if (size := layer.weight.shape[style.startswith("rowwise")]) % ranks:
            if style == "colwise_rep":  # no other layer counts on this one's being split
                continue
            raise ValueError(f"{name} has {size} features")
        layer.style, layer.rank, layer.ranks = style, rank, ranks
        for leaf, whole in list(layer.named_parameters()):
            setattr(layer, leaf, nn.Parameter(layer.part_of(leaf, whole), requires_grad=False))
