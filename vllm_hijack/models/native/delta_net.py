"""Qwen3.5's linear attention: a short convolution, and then the gated delta rule."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from vllm_hijack.models.native.spec import Spec
from vllm_hijack.ops import delta_rule
from vllm_hijack.runtime.states import Slots, Step

from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)


def _widths(config: Any) -> list[int]:
    """Of query, key and value, over all ranks."""
    key = config.linear_num_key_heads * config.linear_key_head_dim
    return [key, key, config.linear_num_value_heads * config.linear_value_head_dim]


def state_bytes(config: Any, ranks: int) -> int:
    """What one layer keeps for one sequence on one rank."""
    widths = _widths(config)
    window = (config.linear_conv_kernel_dim - 1) * sum(widths)
    return 4 * (window + widths[2] * config.linear_key_head_dim) // ranks


def _sharded(widths: list[int], *rest: int) -> nn.Parameter:
    """A float32 parameter of which a rank holds its share of each of these runs of rows."""
    ranks = get_tensor_model_parallel_world_size()
    parameter = nn.Parameter(torch.empty(sum(widths) // ranks, *rest, dtype=torch.float32), False)
    vars(parameter)["weight_loader"] = partial(_load_shares, widths)
    return parameter


def _load_shares(widths: list[int], parameter: Tensor, whole: Tensor) -> None:
    rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
    own = torch.cat([part.chunk(ranks)[rank] for part in whole.split(widths)])
    assert own.shape == parameter.shape
    parameter.data.copy_(own)


class DeltaNet(nn.Module):
    """It is called as attention is, with the step's slots in the place of a cache."""

    def __init__(self, spec: Spec, *_: Any) -> None:
        super().__init__()
        config, ranks = spec.config, get_tensor_model_parallel_world_size()
        hidden, heads, widths = config.hidden_size, config.linear_num_value_heads, _widths(config)
        self.widths = [own // ranks for own in widths]
        self.state_shape = heads // ranks, config.linear_key_head_dim, config.linear_value_head_dim
        self.in_proj_qkv = MergedColumnParallelLinear(hidden, widths, bias=False)
        self.in_proj_z = ColumnParallelLinear(hidden, widths[2], bias=False)
        self.in_proj_b = ColumnParallelLinear(hidden, heads, bias=False)
        self.in_proj_a = ColumnParallelLinear(hidden, heads, bias=False)
        self.conv1d = nn.Module()
        self.conv1d.weight = _sharded(widths, 1, config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = _sharded([heads]), _sharded([heads])
        self.norm = RMSNorm(config.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = RowParallelLinear(widths[2], hidden, bias=False)

    def keep_states_in(self, slots: Slots) -> None:
        channels, _, taps = self.conv1d.weight.shape
        self.windows = slots.pool((taps - 1, channels), torch.float32, self.A_log.device)
        self.states = slots.pool(self.state_shape, torch.float32, self.A_log.device)

    def forward(self, positions: Tensor, x: Tensor, step: Step, attn_metadata: Any) -> Tensor:
        qkv = self.in_proj_qkv(x)[0].float()
        rate = self.in_proj_b(x)[0].float().sigmoid()
        decay = -self.A_log.exp() * softplus(self.in_proj_a(x)[0].float() + self.dt_bias)
        outputs = []
        for rows, slot, is_first in step.prompts:
            if is_first:
                self.windows[slot].zero_()
                self.states[slot].zero_()
            heads = self._heads(qkv[None, rows], slice(slot, slot + 1))
            outputs.append(delta_rule.scan_(*heads, decay[rows], rate[rows], self.states[slot]))
        if len(slots := step.decodes):
            rows = step.decode_rows
            heads = self._heads(qkv[rows, None], slots)
            outputs.append(delta_rule.step_(*heads, decay[rows], rate[rows], self.states, slots))
        mixed = torch.cat(outputs).to(x.dtype).reshape(-1, self.state_shape[2])
        return self.out_proj(self.norm(mixed).view(len(x), -1) * silu(self.in_proj_z(x)[0]))[0]

    def _heads(self, qkv: Tensor, slots: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Convolve `[sequences, tokens, channels]`, and give query, key and value by token."""
        tokens, taps = qkv.shape[1], self.conv1d.weight[:, 0].t().contiguous()
        seen = torch.cat((self.windows[slots], qkv), 1)
        self.windows[slots] = seen[:, tokens:]
        mixed = qkv * taps[-1]
        for lag, tap in enumerate(taps[:-1]):
            mixed.addcmul_(seen[:, lag : lag + tokens], tap)
        heads, key_size, value_size = self.state_shape
        pairs, value = silu(mixed).flatten(0, 1).split([2 * self.widths[0], self.widths[2]], 1)
        pairs = pairs.unflatten(1, (2, -1, key_size))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query, key = pairs.repeat_interleave(heads // pairs.shape[2], 2).unbind(1)
        return query * key_size**-0.5, key, value.unflatten(1, (heads, value_size))
