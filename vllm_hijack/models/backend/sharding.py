"""Which linear layers are split between ranks, and how, as the model's own plan says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from vllm_hijack.models.backend.plan import Plan, pattern_of

# A "_rep" style takes and gives whole tensors. A "local" layer leaves its sum to a later "gather",
# and summing at once gives the same result.
_STYLES = {
    **dict.fromkeys(("colwise", "local_colwise"), "colwise"),
    **dict.fromkeys(("colwise_rep", "colwise_gather_output"), "colwise_rep"),
    **dict.fromkeys(("rowwise", "local_rowwise"), "rowwise"),
    **dict.fromkeys(("rowwise_rep", "rowwise_split_input"), "rowwise_rep"),
}
#: What is right for any model, at the price of a collective for each layer.
GATHERED = (".*", "colwise_rep")


def declared_splits(model: Any) -> list[tuple[str, str]]:
    """The entries of the model's plan that split a linear layer, as regular expressions."""
    plan = {}
    for name, module in model.named_modules():
        if hasattr(module, "base_model") and module.base_model is module:
            declared = getattr(module.config, "base_model_tp_plan", None) or {}
            plan.update({f"{name}.{key}".lstrip("."): style for key, style in declared.items()})
    return [
        (re.escape(key).replace(r"\*", r"\d+"), _STYLES[style])
        for key, style in plan.items()
        if style in _STYLES
    ]


def linears(model: Any, plan: Plan, ranks: int) -> Iterator[tuple[str, nn.Linear, str | None]]:
    """Each linear layer that may be replaced, but for the head, with its style if it is split."""
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and module is not head:
            if pattern_of(name) in plan.parts.kept:
                continue
            style = next((own for key, own in plan.splits if re.fullmatch(key, name)), None)
            if style and (size := module.weight.shape[style.startswith("rowwise")]) % ranks:
                if not style.endswith("_rep"):  # another layer counts on this one's being split
                    raise ValueError(f"{name} has {size} features")
                style = None
            yield name, module, style
