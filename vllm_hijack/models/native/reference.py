"""What the blocks compute for a `Spec`, on PyTorch ops, with no worker and no device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_hijack.models.native import NORMS
from vllm_hijack.models.native.spec import LayerSpec, Spec, head_size
from vllm_hijack.ops.attention import Span, attend, make_tiles

from vllm.model_executor.layers import rotary_embedding


class Reference:
    def __init__(self, spec: Spec, parameters: Mapping[str, Tensor]) -> None:
        self._spec, self._parameters = spec, parameters

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """For one sequence. A window counts its tokens, whatever their positions are."""
        spec = self._spec
        x = self._parameters["model.embed_tokens.weight"][tokens] * spec.embedding_scale
        # vLLM remembers each rotary table, and these are not on the engine's device.
        with mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True):
            for index, layer in enumerate(spec.layers):
                x = self._layer(f"model.layers.{index}.", layer, x, positions)
        logits = self._linear("lm_head", self._norm(spec.norm, "model.norm", x)) * spec.logit_scale
        return (logits / cap).tanh() * cap if (cap := spec.logit_soft_cap) else logits

    def _layer(self, at: str, layer: LayerSpec, x: Tensor, positions: Tensor) -> Tensor:
        spec, norms = self._spec, iter(NORMS[self._spec.layout])

        def normed(y: Tensor, *layouts: str) -> Tensor:
            return self._norm(spec.norm, at + next(norms), y) if spec.layout in layouts else y

        given = normed(x, "before", "around", "parallel")
        attended = self._attention(f"{at}self_attn.", layer, given, positions)
        x = x + normed(attended, "after", "around") * spec.residual_scale
        given = given if spec.layout == "parallel" else normed(x, "before", "around")
        parts = ("gate_proj", "up_proj") if spec.gated else ("up_proj",)
        inner = _plainly(spec.activation())(self._fused(f"{at}mlp.", "gate_up_proj", parts, given))
        mixed = self._linear(f"{at}mlp.down_proj", inner)
        return x + normed(mixed, "after", "around") * spec.residual_scale

    def _attention(self, at: str, layer: LayerSpec, x: Tensor, positions: Tensor) -> Tensor:
        spec, size = self._spec, head_size(self._spec.config)
        qkv = self._fused(at, "qkv_proj", ("q_proj", "k_proj", "v_proj"), x)
        wide = spec.config.num_attention_heads * size
        narrow = (qkv.shape[1] - wide) // 2
        q, k, v = (own.contiguous() for own in qkv.split([wide, narrow, narrow], 1))

        def normed(name: str, y: Tensor) -> Tensor:
            rows = y.view(-1, size) if spec.qk_norm_over == "each head" else y
            return self._norm(spec.qk_norm, at + name, rows).view_as(y) if spec.qk_norm else y

        if not spec.qk_norm_after_rotary:
            q, k = normed("q_norm", q), normed("k_norm", k)
        if layer.rope:
            q, k = _plainly(layer.rope())(positions, q, k)
        if spec.qk_norm_after_rotary:
            q, k = normed("q_norm", q), normed("k_norm", k)
        q, k, v = (own.view(len(x), -1, size) for own in (q, k, v))
        tiles = make_tiles([Span(len(x), np.arange(len(x)))], x.device, layer.window)
        cap = spec.attention_soft_cap
        mixed = attend(q, k, v, tiles, spec.attention_scale, layer.window, soft_cap=cap)
        return self._linear(f"{at}o_proj", mixed.flatten(1))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self._parameters[f"{name}.weight"], self._parameters.get(f"{name}.bias"))

    def _fused(self, at: str, whole: str, parts: tuple[str, ...], x: Tensor) -> Tensor:
        names = (whole,) if f"{at}{whole}.weight" in self._parameters else parts
        return torch.cat([self._linear(at + name, x) for name in names], -1)

    def _norm(self, make: Any, name: str, x: Tensor) -> Tensor:
        norm = make(x.shape[-1])
        for leaf, own in norm.named_parameters():
            own.copy_(self._parameters[f"{name}.{leaf}"])
        return _plainly(norm)(x)


def _plainly(module: Any) -> Callable[..., Any]:
    return getattr(module, "forward_native", module)
