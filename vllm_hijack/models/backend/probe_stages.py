"""Try a model's pipeline stages on a stand-in: some layers pass on more than the hidden state."""

from __future__ import annotations

from typing import Any

from torch import nn

from vllm_hijack.checkpoint import setting
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.backend import stages
from vllm_hijack.models.backend.layers import TOKENS, Trial
from vllm_hijack.models.backend.plan import Pipeline, Plan
from vllm_hijack.models.backend.stand_in import StandIn, alike, brief

from vllm.distributed.utils import get_pp_indices


def staged_plan(model: Any, plan: Plan, count: int) -> Plan:
    try:
        with StandIn(model):
            return plan._replace(pipeline=_pipeline(model, plan, count))
    except Exception as error:  # the model's code, which may raise anything
        raise UnsupportedError(
            f"{type(model).__name__} can't run with pipeline_parallel_size={count}: its layers "
            f"can't be cut there ({brief(error)}). Use pipeline_parallel_size=1, or move the cuts "
            "with VLLM_PP_LAYER_PARTITION."
        ) from error


def _pipeline(model: Any, plan: Plan, count: int) -> Pipeline:
    inner = plan.layers[0].owner if plan.layers else plan.mixers[0].name
    name, stack = next(
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and inner.startswith(f"{name}.")
    )
    trial, seen = Trial(model, plan.mixers), []
    with stack[0].register_forward_hook(lambda _, args, output: seen.append(output)):
        whole = trial.prompt().tensors[-1]
    results = len(seen[0]) if isinstance(seen[0], tuple) else 0
    shape = (seen[0][0] if results else seen[0]).shape
    if shape[:2] != (1, len(TOKENS)):
        raise ValueError("its hidden state has no one row for each token")
    ranges = tuple(get_pp_indices(len(stack), stage, count) for stage in range(count))
    pipeline, layers, hidden = Pipeline(name, ranges, tuple(shape[2:]), results), list(stack), None
    for stage in range(count):
        stages.cut(model, pipeline, stage)
        with setting(stages.RECEIVED, hidden):
            hidden = trial.prompt().tensors[-1]
        for index, layer in enumerate(layers):
            stack[index] = layer
    if hidden is None or not alike(hidden, whole):
        raise ValueError("they pass on more than the hidden state")
    return pipeline
