"""Qwen's mixture of experts, in the place of a layer's MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vllm_hijack.models.experts import make_experts
from vllm_hijack.models.native import ACTIVATIONS
from vllm_hijack.models.native.blocks import MLP
from vllm_hijack.models.native.spec import Spec, cannot_compute

from vllm.model_executor.layers.linear import ReplicatedLinear


def check_activation(config: Any) -> None:
    if ACTIVATIONS.get(config.hidden_act) != "silu":
        raise cannot_compute(f"experts with the activation {config.hidden_act!r}")


class SparseMLP(nn.Module):
    def __init__(self, spec: Spec, quant_config: Any, prefix: str) -> None:
        super().__init__()
        config = spec.config
        hidden, count = config.hidden_size, config.num_experts
        self.top_k = config.num_experts_per_tok
        self.renormalise = getattr(config, "norm_topk_prob", True)
        self.gate = ReplicatedLinear(hidden, count, bias=False)
        self.experts = make_experts(
            count, hidden, config.moe_intermediate_size, quant_config, f"{prefix}.experts"
        )
        self.shared_expert = None
        if inner := getattr(config, "shared_expert_intermediate_size", None):
            shared = replace(spec, inner_size=inner)
            self.shared_expert = MLP(shared, quant_config, f"{prefix}.shared_expert")
            self.shared_expert_gate = ReplicatedLinear(hidden, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self._route(self.gate(x)[0])
        mixed = self.experts(x, chosen, weights)
        if self.shared_expert is None:
            return mixed
        return mixed + self.shared_expert_gate(x)[0].sigmoid() * self.shared_expert(x)

    def _route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_topk

        return fused_topk(logits, logits, self.top_k, self.renormalise)
