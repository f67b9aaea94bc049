"""Put vLLM's linear layers, embedding and experts into an empty model, under the same names.

They bring quantisation, LoRA and the splitting between ranks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vllm_hijack.compat.layers import method_of
from vllm_hijack.models.backend import experts, sharding
from vllm_hijack.models.backend.mixers import ROWS
from vllm_hijack.models.backend.plan import Plan, pattern_of
from vllm_hijack.models.experts import make_experts
from vllm_hijack.runtime.quantised import matrices_of

from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

_CLASSES: dict[str | None, tuple[Any, dict[str, bool]]] = {
    None: (ReplicatedLinear, {}),
    "colwise": (ColumnParallelLinear, {}),
    "colwise_rep": (ColumnParallelLinear, {"gather_output": True}),
    "rowwise": (RowParallelLinear, {}),
    "rowwise_rep": (RowParallelLinear, {"input_is_parallel": False}),
}


class Head(ParallelLMHead):
    """One that can be called, as transformers calls it."""

    def forward(self, hidden: Tensor) -> Tensor:
        logits = method_of(self).apply(self, hidden, self.bias)
        return tensor_model_parallel_all_gather(logits)[..., : self.num_embeddings]


class _Embedding(VocabParallelEmbedding, nn.Embedding):
    """Goes beneath a model's own subclass of `nn.Embedding`, such as one that scales its rows."""

    def forward(self, input_: torch.Tensor) -> Any:
        if self.tp_size > 1 or matrices_of(self.weight):
            return super().forward(input_)
        # vLLM's widens the ids to 64 bits, which Neuron's compiler lacks.
        return nn.functional.embedding(input_, self.weight)


def swap(model: Any, plan: Plan, quant_config: Any) -> None:
    ranks = get_tensor_model_parallel_world_size()
    for name, old, style in sharding.linears(model, plan, ranks):
        replace(model, name, _linear(name, old, style, quant_config))
    swap_experts(model, quant_config)
    _swap_ends(model, plan, ranks)


def swap_experts(model: Any, quant_config: Any) -> None:
    for name, old in experts.plain_in(model):
        count, hidden, inner = old.down_proj.shape
        replace(model, name, make_experts(count, hidden, inner, quant_config, name))


def replace(model: nn.Module, name: str, module: nn.Module) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, module)


def _linear(name: str, old: nn.Linear, style: str | None, quant_config: Any) -> nn.Module:
    kind, options = _CLASSES[style]
    own = {"params_dtype": old.weight.dtype, "quant_config": quant_config, "prefix": name}
    new = kind(old.in_features, old.out_features, old.bias is not None, **own, **options)
    return as_torchs(new, old)


def as_torchs(layer: Any, like: Any, adapted: bool = False) -> Any:
    """Have one of vLLM's linear layers, or the LoRA layer around it, answer as `nn.Linear` does."""
    own = layer.forward

    def forward(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if adapted and (within := ROWS.get()):  # vLLM finds each token's adapter by its row
            place, tokens = within
            y = own(pad(rows, (0, 0, place.start, tokens - place.start - len(rows))))[0][place]
        else:
            y = own(rows)[0]
        return y.view(*x.shape[:-1], y.shape[-1])

    asked = {k: v for k, v in vars(like).items() if k[0] != "_" and not hasattr(layer, k)}
    vars(layer).update(asked, forward=forward)
    if not hasattr(layer, "weight"):  # code may still ask for its dtype or its device
        blank = torch.full((), torch.nan, dtype=like.weight.dtype, device=_device_of(layer))
        vars(layer)["weight"] = blank.expand(like.weight.shape)
    return layer


def _device_of(layer: nn.Module) -> torch.device:
    return next(layer.parameters()).device


def _swap_ends(model: Any, plan: Plan, ranks: int) -> None:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    def is_free(module: Any) -> bool:
        return module in names and pattern_of(names[module]) not in plan.parts.kept

    has_table = (
        isinstance(embedding, nn.Embedding) and is_free(embedding) and not embedding.max_norm
    )
    has_head = type(head) is nn.Linear and is_free(head)
    tied = getattr(head, "weight", None) is getattr(embedding, "weight", ...)
    if tied and not (has_table and (has_head or head not in names)):
        return
    if has_table:
        table = VocabParallelEmbedding(*embedding.weight.shape, padding_size=ranks)
        own = () if type(embedding) is nn.Embedding else (type(embedding),)
        table.__class__ = type(type(embedding).__name__, (*own, _Embedding), {})
        vars(table).update({k: v for k, v in vars(embedding).items() if k not in vars(table)})
        for key in ("_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(table)[key] = vars(embedding)[key]
        table._parameters.update({**embedding._parameters, **table._parameters})
        replace(model, names[embedding], table)
    if has_head:
        new = Head(*head.weight.shape, head.bias is not None, head.weight.dtype, padding_size=ranks)
        new.weight = table.weight if tied else new.weight
        replace(model, names[head], new)
