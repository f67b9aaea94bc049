"""Find a model's stacked experts, so that each runs on its own tokens only, and on a kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from vllm_hijack import layer
from vllm_hijack.models.backend.census import is_altered
from vllm_hijack.models.quantised.awaited import Awaited
from vllm_hijack.ops.moe import each_on_its_tokens
from vllm_hijack.runtime.quantised import matrices_of, product

_GPT_OSS = ("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts")
_LLAMA_4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts")
_PECULIAR = ("has_bias", "has_post_expert_norm", "is_transposed")


def plain_in(model: Any) -> list[tuple[str, Any]]:
    """The SwiGLU experts behind the interface of transformers 5, which says what they compute."""
    return [(name, own) for name, own in model.named_modules() if _is_plain(own)]


def _is_plain(module: Any) -> bool:
    gate = getattr(type(module), "_apply_gate", None)
    return (
        getattr(gate, "__name__", "") == "_default_apply_gate"
        and module.has_gate
        and not is_altered(module)
        and not any(getattr(module, flag) for flag in _PECULIAR)
        and "silu" in type(module.act_fn).__name__.lower()
        and module.state_dict().keys() == {"gate_up_proj", "down_proj"}
        and len(module.gate_up_proj) == len(module.down_proj) == module.num_experts
    )


def _class_of(module: Any) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def run_routed_only(model: Any) -> None:
    """For the two classes that would run every expert on every token."""
    for module in model.modules():
        if _class_of(module) == _GPT_OSS:
            module.training = True  # all it changes is that transformers 4 loops on a GPU too
        elif _class_of(module) == _LLAMA_4:
            module.forward = partial(_where_not_zero, module)


def _where_not_zero(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Each expert is given every token, as zeros if it is not routed there. They give zeros."""
    given = hidden_states.unflatten(0, (len(self.down_proj), -1))
    output, routed = torch.zeros_like(given), given.any(-1)
    for number in routed.any(-1).nonzero().flatten().tolist():
        gate, up = (given[number, routed[number]] @ self.gate_up_proj[number]).chunk(2, -1)
        output[number, routed[number]] = (up * self.act_fn(gate)) @ self.down_proj[number]
    return output.flatten(0, 1)


def clamped_in(model: Any) -> list[Any]:
    """gpt-oss's, where the Triton kernel is to run them."""
    modules = model.modules() if layer.on("executor.triton_gpt_oss") else ()
    return [own for own in modules if _class_of(own) == _GPT_OSS]


def fuse(model: Any) -> None:
    for module in clamped_in(model):
        if not any(map(matrices_of, module.parameters())):
            module.forward = partial(_forward, module)


def await_quantised(model: Any) -> None:
    """Let gpt-oss's experts, which are no layers of vLLM's, stay quantised too."""
    for module in model.modules():
        if _class_of(module) == _GPT_OSS:
            for name in ("gate_up_proj", "down_proj"):
                setattr(module, name, Awaited.like(getattr(module, name), transposed=True))
            module.forward = partial(_one_by_one, module)


def _one_by_one(
    self: Any, hidden_states: torch.Tensor, router_indices: Any, routing_weights: Any
) -> torch.Tensor:
    gate_up, down = (matrices_of(own) or own.mT for own in (self.gate_up_proj, self.down_proj))

    def expert(number: int, rows: torch.Tensor) -> torch.Tensor:
        both = product(rows, gate_up[number], self.gate_up_proj_bias[number])
        gate, up = both[:, ::2].clamp(max=self.limit), both[:, 1::2].clamp(-self.limit, self.limit)
        gated = (up + 1) * (gate * torch.sigmoid(gate * self.alpha))
        return product(gated, down[number], self.down_proj_bias[number])

    weights = _of_the_chosen(self, router_indices, routing_weights)
    mixed = each_on_its_tokens(expert, hidden_states.flatten(0, -2), weights, router_indices)
    return mixed.view_as(hidden_states)


def _of_the_chosen(self: Any, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """transformers 4 gives a weight for every expert."""
    return weights if hasattr(self, "has_gate") else weights.gather(1, chosen)


def _forward(
    self: Any, hidden_states: torch.Tensor, router_indices: Any, routing_weights: Any
) -> torch.Tensor:
    from vllm_hijack.ops.triton.grouped import Clamped, mix

    matrices = self.gate_up_proj.mT, self.down_proj.mT
    clamped = Clamped(self.gate_up_proj_bias, self.down_proj_bias, self.alpha, self.limit)
    weights = _of_the_chosen(self, router_indices, routing_weights)
    mixed = mix(hidden_states, *matrices, weights, router_indices, clamped)
    return mixed.view_as(hidden_states)
