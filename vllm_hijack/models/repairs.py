"""Make a class of vLLM's honour the settings that it ignores, between its build and its weights.

Each class was written for the checkpoints of its day, and takes their settings for granted. Its
record in `families` says what to repair, and `Build` has the tools.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Callable, Literal

import torch
from torch import nn

from vllm_hijack.checkpoint import rope
from vllm_hijack.compat.layers import activation, splits_in_thirds
from vllm_hijack.families import Family
from vllm_hijack.models import layers, weights
from vllm_hijack.models.rotary import stays_vllms
from vllm_hijack.models.windows import layer_index

from vllm.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs


@contextmanager
def pretending(family: Family, model_config: Any) -> Iterator[None]:
    """Give the config, for the while, the settings without which the class can't be built."""
    config, settings = model_config.hf_config, dict(family.asserted)
    # vLLM's table can't be built for part of a head.
    if rope.table_kind(config) == "longrope" and not stays_vllms(model_config):
        settings["rope_scaling"] = None
    real = {key: getattr(config, key) for key in settings}
    config.update(settings)
    try:
        yield
    finally:
        config.update(real)


@dataclass
class Build:
    """A model with no weights yet, and what it was built from."""

    model: Any
    config: Any
    cache_config: Any
    quant_config: Any

    def repair(self, family: Family) -> None:
        for key, names in family.biases.items():
            self._set_biases(self.setting(key), names)
        if family.repair:
            family.repair(self)
        if family.fixed_heads:
            config = self.config
            size = self.setting("head_dim", config.hidden_size // config.num_attention_heads)
            built = {(qkv.head_size, qkv.total_num_kv_heads) for qkv in self.modules(".qkv_proj")}
            if built != {(size, config.num_key_value_heads)}:
                self._replace_attention(dict)
        if family.ties == "never" and self.config.tie_word_embeddings:
            weights.load_through(self.model, weights.with_tied_head)
        elif family.ties == "always" and not self.config.tie_word_embeddings:
            if not isinstance(getattr(self.model, "lm_head", None), ParallelLMHead):
                self.model.lm_head = ParallelLMHead(self.config.vocab_size, self.config.hidden_size)
                self.use_head()
            head = self.model.lm_head
            weights.load_apart(self.model, "lm_head.weight", head.weight)

    def modules(self, *endings: str) -> list[Any]:
        return [own for name, own in self.model.named_modules() if name.endswith(endings)]

    def attention(self) -> list[tuple[int, Any]]:
        """Each layer's number, with the backend's implementation of its attention."""
        named = self.model.named_modules()
        return [(layer_index(name), own.impl) for name, own in named if isinstance(own, Attention)]

    def setting(self, key: str, default: Any = None) -> Any:
        return getattr(self.config, key, default)

    def set(self, attribute: str, value: Any, *endings: str) -> None:
        for module in self.modules(*endings):
            setattr(module, attribute, value)

    def splits_in_thirds(self, attention: str) -> bool:
        return splits_in_thirds(self.beside_the_class(attention))

    def beside_the_class(self, name: str) -> Any:
        return getattr(sys.modules[type(self.model).__module__], name)

    def activation(self, name: str, width: int) -> nn.Module:
        return activation(name, self.quant_config, width)

    def column_linear(self, inputs: int, outputs: int, **options: Any) -> nn.Module:
        return ColumnParallelLinear(inputs, outputs, quant_config=self.quant_config, **options)

    def row_linear(self, inputs: int, outputs: int, **options: Any) -> nn.Module:
        return RowParallelLinear(inputs, outputs, quant_config=self.quant_config, **options)

    def norm_heads(
        self,
        query: str,
        key: str,
        how: Literal["one for all", "one each", "across them"],
        eps: float,
    ) -> None:
        """Give attention norms of query and of key, under these names."""
        config = self.config
        size = config.hidden_size // config.num_attention_heads
        heads = {query: config.num_attention_heads, key: config.num_key_value_heads}
        norms: dict[str, Callable[[int], nn.Module]] = {
            "one for all": lambda count: layers.HeadNorm(size, eps),
            "one each": lambda count: layers.NormPerHead(count, size, eps),
            "across them": lambda count: layers.NormOverHeads(count * size, eps),
        }
        self._replace_attention(lambda: {name: norms[how](count) for name, count in heads.items()})

    def parallel_residual(self) -> None:
        decoder = self.model.model
        decoder.layers = nn.ModuleList(map(layers.ParallelResidual, decoder.layers))

    def load_heads_apart(self, projection: str, heads: int) -> None:
        weights.load_through(self.model, partial(weights.with_heads_apart, projection, heads))

    def use_head(self, bias: str = "lm_head.bias") -> None:
        """Compute the logits with `lm_head` and this bias, whatever the class would use."""
        self.model.compute_logits = partial(_logits, self.model, attrgetter(bias))

    def bias_logits(self, name: str) -> None:
        head = self.model.lm_head
        # No parameter, since a checkpoint may leave it out.
        self.model.register_buffer(name, bias := torch.zeros(len(head.weight)), False)
        set_weight_attrs(bias, {"output_dim": 0, "weight_loader": head.weight_loader})
        self.use_head(name)
        weights.load_through(self.model, partial(weights.into, name, bias))

    def _set_biases(self, wanted: bool | None, names: tuple[str, ...]) -> None:
        for linear in self.modules(*names):
            if wanted and linear.bias is None:
                size = getattr(linear, "output_size_per_partition", linear.output_size)
                linear.bias = bias = nn.Parameter(torch.zeros(size), requires_grad=False)
                set_weight_attrs(bias, {"output_dim": 0, "weight_loader": linear.weight_loader})
            elif wanted is False:
                linear.bias = None

    def _replace_attention(self, norms: Callable[[], dict[str, nn.Module]]) -> None:
        for layer in [own for own in self.model.modules() if hasattr(own, "self_attn")]:
            layer.self_attn = layers.SelfAttention(
                layer.self_attn, self.config, self.cache_config, self.quant_config, **norms()
            )


def _logits(model: Any, bias: Any, hidden_states: torch.Tensor, sampling_metadata: Any) -> Any:
    return model.logits_processor(model.lm_head, hidden_states, sampling_metadata, bias(model))
