"""gpt-oss's experts on the Triton kernel.

On a GPU, transformers computes every expert for every token, and on the host it loops over them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from vllm_hijack import layer

_CLASS = ("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts")


def fused_in(model: Any) -> list[Any]:
    """The modules that the kernel is to run."""
    modules = model.modules() if layer.on("executor.triton_gpt_oss") else ()
    return [own for own in modules if (type(own).__module__, type(own).__name__) == _CLASS]


def fuse(model: Any) -> None:
    for module in fused_in(model):
        module.forward = partial(_forward, module)


def _forward(
    self: Any, hidden_states: torch.Tensor, router_indices: Any, routing_weights: Any
) -> torch.Tensor:
    from vllm_hijack.ops.triton.grouped import Clamped, mix

    matrices = self.gate_up_proj.mT, self.down_proj.mT
    clamped = Clamped(self.gate_up_proj_bias, self.down_proj_bias, self.alpha, self.limit)
    weights = routing_weights.gather(1, router_indices)
    return mix(hidden_states, *matrices, weights, router_indices, clamped).view_as(hidden_states)
