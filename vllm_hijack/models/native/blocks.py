"""The layers of a dense decoder, from vLLM's own, under the names that checkpoints use."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from vllm_hijack.core.capability import Capability
from vllm_hijack.layer import active_plan, active_profile
from vllm_hijack.models.native.spec import LayerSpec, Spec
from vllm_hijack.models.native.windows import set_window
from vllm_hijack.runtime.cpu import fusion
from vllm_hijack.runtime.packed_qkv import can_pack, split_and_rotate

from vllm.attention import Attention
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)


class GatedMLP(nn.Module):
    def __init__(self, spec: Spec, quant_config: Any, prefix: str) -> None:
        super().__init__()
        hidden, inner = spec.config.hidden_size, spec.config.intermediate_size
        options = {"bias": False, "quant_config": quant_config}
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [inner, inner], prefix=f"{prefix}.gate_up_proj", **options
        )
        self.down_proj = RowParallelLinear(inner, hidden, prefix=f"{prefix}.down_proj", **options)
        self.act_fn = spec.gate()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class SelfAttention(nn.Module):
    def __init__(
        self, spec: Spec, layer: LayerSpec, cache_config: Any, quant_config: Any, prefix: str
    ) -> None:
        super().__init__()
        config = spec.config
        hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_dim
        options = {"bias": spec.attention_bias, "quant_config": quant_config}
        self.qkv_proj = qkv = QKVParallelLinear(
            hidden, size, heads, config.num_key_value_heads, prefix=f"{prefix}.qkv_proj", **options
        )
        self.o_proj = RowParallelLinear(heads * size, hidden, prefix=f"{prefix}.o_proj", **options)
        self.head_size, self.head_norms = size, spec.head_norms
        self.q_size, self.kv_size = qkv.num_heads * size, qkv.num_kv_heads * size
        if spec.head_norms:
            self.q_norm, self.k_norm = spec.norm(size), spec.norm(size)
        self.rotary_emb: Any = layer.rope()
        self.packed = active_profile().supports(Capability.PACKED_QK_ROTARY)
        self.attn = Attention(
            qkv.num_heads,
            size,
            spec.attention_scale,
            qkv.num_kv_heads,
            cache_config=cache_config,
            quant_config=quant_config,
            prefix=f"{prefix}.attn",
        )
        set_window(self.attn, layer.window)

    def forward(
        self, positions: torch.Tensor, x: torch.Tensor, kv_cache: Any, attn_metadata: Any
    ) -> torch.Tensor:
        qkv, rotary = self.qkv_proj(x)[0], self.rotary_emb
        q, k, v = qkv.split_with_sizes((self.q_size, self.kv_size, self.kv_size), -1)
        if self.packed and can_pack(rotary.__class__) and not qkv.requires_grad:
            if self.head_norms:
                q.copy_(self._each_head(self.q_norm, q))
                k.copy_(self._each_head(self.k_norm, k))
            q, k, v = split_and_rotate(qkv, positions, rotary, self.q_size, self.kv_size)
        else:
            if self.head_norms:
                q, k = self._each_head(self.q_norm, q), self._each_head(self.k_norm, k)
            q, k = rotary(positions, q, k)
        return self.o_proj(self.attn(q, k, v, kv_cache, attn_metadata))[0]

    def _each_head(self, norm: nn.Module, x: torch.Tensor) -> torch.Tensor:
        # vLLM's CUDA norm ignores strides.
        return norm(x.contiguous().view(-1, self.head_size)).view(x.shape)


class DecoderLayer(nn.Module):
    """Each sum with the residual is left to the next norm, which does both in one kernel."""

    def __init__(
        self, spec: Spec, layer: LayerSpec, cache_config: Any, quant_config: Any, prefix: str
    ) -> None:
        super().__init__()
        hidden = spec.config.hidden_size
        self.self_attn = SelfAttention(
            spec, layer, cache_config, quant_config, f"{prefix}.self_attn"
        )
        self.mlp = GatedMLP(spec, quant_config, f"{prefix}.mlp")
        self.input_layernorm = spec.norm(hidden)
        self.post_attention_layernorm = spec.norm(hidden)
        self.output_norms = spec.output_norms
        self.fuses = any(d.patch.id == "executor.cpu_layer" for d in active_plan().selected)
        if spec.output_norms:
            self.pre_feedforward_layernorm = spec.norm(hidden)
            self.post_feedforward_layernorm = spec.norm(hidden)

    def forward(
        self,
        positions: torch.Tensor,
        x: torch.Tensor,
        residual: torch.Tensor | None,
        kv_cache: Any,
        attn_metadata: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        arguments = (self, positions, x, kv_cache, attn_metadata, residual)
        if self.fuses and (fused := fusion.run_layer(*arguments, home=__name__)):
            return fused
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(positions, x, kv_cache, attn_metadata)
        if self.output_norms:
            x, residual = self.pre_feedforward_layernorm(self.post_attention_layernorm(x), residual)
            return self.post_feedforward_layernorm(self.mlp(x)), residual
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual
