"""Try a model's tensor-parallel plan on a stand-in: not every plan is right."""

from __future__ import annotations

import re
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.nn.functional import pad

from vllm_hijack.models.backend import sharding
from vllm_hijack.models.backend.layers import Trial
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.models.backend.stand_in import StandIn


def split_plan(model: Any, plan: Plan, ranks: int) -> Plan:
    """The plan as one rank sees it. Attention, or all else, stays whole if it can't be split."""
    splits = sharding.declared_splits(model)
    attention = [entry for entry in splits if re.search("attn|attention", entry[0])]
    others = [entry for entry in splits if entry not in attention]
    with StandIn(model):
        trial = Trial(model, plan.mixers)
        for chosen in filter(None, (splits, others, attention)):
            with suppress(Exception):  # the model's code, which may raise anything
                own = plan._replace(splits=tuple(chosen))
                _check_ranks_are_independent(trial, own, ranks)
                return _as_one_rank(trial, own, ranks)
    return plan._replace(splits=(sharding.GATHERED,))


def _as_one_rank(trial: Trial, plan: Plan, ranks: int) -> Plan:
    def own_share(features: torch.Tensor) -> torch.Tensor:
        return features.chunk(ranks, -1)[0].contiguous()

    def widened(share: torch.Tensor) -> torch.Tensor:
        return pad(share, (0, share.shape[-1] * (ranks - 1)))

    layers = []
    for whole, part in zip(plan.layers, _run(trial, plan, ranks, own_share, widened).layers):
        if part.key_size != whole.key_size or (
            part.heads * whole.kv_heads != part.kv_heads * whole.heads
        ):
            raise ValueError("it cuts through attention heads")
        layers.append(whole._replace(heads=part.heads, kv_heads=part.kv_heads))
    return plan._replace(layers=tuple(layers))


def _check_ranks_are_independent(trial: Trial, plan: Plan, ranks: int) -> None:
    """Between a split and its sum, put NaN in the features that other ranks would hold."""

    def others_as(value: float, features: torch.Tensor) -> torch.Tensor:
        features = features.clone()
        features[..., features.shape[-1] // ranks :] = value
        return features

    run = _run(trial, plan, ranks, lambda y: others_as(torch.nan, y), lambda x: others_as(0, x))
    if run.tensors[-1].isnan().any():
        raise ValueError("a rank would need features that another holds")


def _run(trial: Trial, plan: Plan, ranks: int, after_split: Any, before_sum: Any) -> Any:
    with ExitStack() as hooks:
        for _, module, style in sharding.linears(trial.model, plan, ranks):
            if style == "colwise":
                hooks.enter_context(module.register_forward_hook(lambda _, x, y: after_split(y)))
            elif style == "rowwise":
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: before_sum(*x)))
        return trial.prompt()
