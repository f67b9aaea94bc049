"""Try a model's tensor-parallel plan on a stand-in: not every plan is right."""

from __future__ import annotations

import re
from typing import Any

import torch

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.backend import packed, sharding
from vllm_hijack.models.backend.build import build_empty
from vllm_hijack.models.backend.layers import Recorder, record_packed
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.models.backend.stand_in import StandIn, brief

Splits = list[tuple[str, str]]


def split_plan(hf_class: type, hf_config: Any, plan: Plan, ranks: int) -> Plan:
    """The plan as one rank sees it. Attention, or all else, stays whole if it can't be split."""

    def empty() -> Any:
        return build_empty(hf_class, hf_config, packed.NAME)

    splits = sharding.declared_splits(empty())
    attention = [entry for entry in splits if re.search("attn|attention", entry[0])]
    others = [entry for entry in splits if entry not in attention]
    fault = "its config has no base_model_tp_plan"
    for chosen in filter(None, (splits, others, attention)):
        try:
            part = _as_one_rank(empty(), chosen, plan, ranks)
            _check_ranks_are_independent(empty(), chosen, ranks)
        except Exception as error:  # the model's code, which may raise anything
            fault = f"its base_model_tp_plan fails ({brief(error)})"
        else:
            return part
    raise UnsupportedError(
        f"{hf_class.__name__} can't run with tensor_parallel_size={ranks}: {fault}. Use "
        "tensor_parallel_size=1."
    )


def _as_one_rank(model: Any, splits: Splits, plan: Plan, ranks: int) -> Plan:
    sharding.split(model, splits, 0, ranks, sharding.LoneLinear)
    layers = []
    for whole, part in zip(plan.layers, _run(model).layers):
        if part.key_size != whole.key_size or (
            part.heads * whole.kv_heads != part.kv_heads * whole.heads
        ):
            raise ValueError("it cuts through attention heads")
        layers.append(whole._replace(heads=part.heads, kv_heads=part.kv_heads))
    if len({layer.kv_heads for layer in layers}) > 1:
        raise ValueError("it splits the heads of some layers only")
    return plan._replace(layers=tuple(layers), splits=tuple(splits))


def _check_ranks_are_independent(model: Any, splits: Splits, ranks: int) -> None:
    """Between a split and its sum, put NaN in the features that other ranks would hold."""

    def others_as(value: float, features: torch.Tensor) -> torch.Tensor:
        features = features.clone()
        features[..., features.shape[-1] // ranks :] = value
        return features

    for name, module in model.named_modules():
        style = type(module) is torch.nn.Linear and sharding.style_of(name, splits)
        if style == "colwise":
            module.register_forward_hook(lambda _, inputs, y: others_as(float("nan"), y))
        elif style == "rowwise":
            module.register_forward_pre_hook(lambda _, inputs: others_as(0, inputs[0]))
    if _run(model).tensors[-1].isnan().any():
        raise ValueError("a rank would need features that another holds")


def _run(model: Any) -> Recorder:
    with StandIn(model):
        return record_packed(model, torch.arange(5, 11), torch.arange(6))
