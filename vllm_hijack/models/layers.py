"""Layers for the settings that a class of vLLM's has no code for."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from vllm_hijack.compat.attention import in_place_of

from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_gather,
)
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear


class SelfAttention(nn.Module):
    """Llama's attention with any grouping and head size, norms of query and key, and clipping.

    It stands in for `stock`, and keeps its biases, its rotary embedding and its names.
    """

    def __init__(
        self, stock: Any, config: Any, cache_config: Any, quant_config: Any, **norms: nn.Module
    ) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        size = getattr(config, "head_dim", hidden // heads)
        self.qkv_proj = qkv = QKVParallelLinear(
            hidden,
            size,
            heads,
            config.num_key_value_heads,
            bias=stock.qkv_proj.bias is not None,
            quant_config=quant_config,
        )
        self._sizes = [count * size for count in (qkv.num_heads, *[qkv.num_kv_heads] * 2)]
        self._output = "dense" if hasattr(stock, "dense") else "o_proj"
        biased = getattr(stock, self._output).bias is not None
        output = RowParallelLinear(heads * size, hidden, biased, quant_config=quant_config)
        self._norms = list(norms)
        for name, module in {self._output: output, **norms}.items():
            self.add_module(name, module)
        self._clip = getattr(config, "clip_qkv", None)
        self.rotary_emb = stock.rotary_emb
        self.attn = in_place_of(
            stock.attn,
            qkv.num_heads,
            size,
            size**-0.5,
            qkv.num_kv_heads,
            cache_config=cache_config,
            quant_config=quant_config,
        )

    def forward(
        self,
        positions: torch.Tensor | None = None,
        hidden_states: torch.Tensor | None = None,
        kv_cache: torch.Tensor | None = None,
        attn_metadata: Any = None,
        position_ids: torch.Tensor | None = None,  # Phi's name for `positions`
        **options: Any,
    ) -> torch.Tensor:
        q, k, v = self.qkv_proj(hidden_states)[0].split(self._sizes, -1)
        if self._norms:
            q, k = (getattr(self, name)(x.contiguous()) for name, x in zip(self._norms, (q, k)))
        if self._clip is not None:
            q, k, v = (x.clamp(-self._clip, self._clip) for x in (q, k, v))
        q, k = self.rotary_emb(position_ids if positions is None else positions, q, k)
        attended = self.attn(q, k, v, kv_cache, attn_metadata, **options)
        return getattr(self, self._output)(attended)[0]


class HeadNorm(nn.LayerNorm):
    """One layer norm, applied to each head."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.unflatten(-1, (-1, *self.normalized_shape))).flatten(-2)


class NormOverHeads(RMSNorm):
    """One RMS norm over all heads, of which this rank may hold only some."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return over_all_ranks(super().forward, len(self.weight), x)


def over_all_ranks(norm: Any, width: int, x: torch.Tensor) -> torch.Tensor:
    """A norm over all heads, of which this rank holds some, and other ranks perhaps the same."""
    own = x.shape[-1]
    if own == width:
        return norm(x)
    parts = tensor_model_parallel_all_gather(x).unflatten(-1, (width // own, -1, own))
    normed = norm(parts[:, :, 0].flatten(1).contiguous()).split(own, -1)
    return normed[get_tensor_model_parallel_rank() // parts.shape[2]].contiguous()


class NormPerHead(nn.Module):
    """A layer norm for each head. Every rank loads them all, and uses those of its own heads."""

    def __init__(self, heads: int, size: int, eps: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(size, eps, bias=False) for _ in range(heads))
        self._size = size
        rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        self._first = heads * rank // ranks

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = enumerate(x.split(self._size, -1), self._first)
        return torch.cat([self.norms[index](head) for index, head in heads], -1)


class ParallelResidual(nn.Module):
    """StableLM's decoder layer, with attention and MLP side by side behind one norm."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.input_layernorm = stock.input_layernorm
        self.self_attn, self.mlp = stock.self_attn, stock.mlp

    def forward(
        self, positions: torch.Tensor, residual: torch.Tensor, *step: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.input_layernorm(residual)
        attended = self.self_attn(positions, x, *step)
        return residual + attended + self.mlp(x), residual
