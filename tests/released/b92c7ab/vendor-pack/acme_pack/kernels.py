"""Where a real pack would call its SDK."""

from __future__ import annotations

import torch


def split_rotated(
    qkv: torch.Tensor, cos_sin: torch.Tensor, q_size: int, kv_size: int
) -> tuple[torch.Tensor, ...]:
    """Query, key and value, the first two turned as complex numbers."""
    qk, value = qkv.split((q_size + kv_size, kv_size), -1)
    heads = qk.float().unflatten(-1, (-1, cos_sin.shape[-1]))
    turned = (
        torch.complex(*heads.chunk(2, -1)) * torch.complex(*cos_sin.float().chunk(2, -1))[:, None]
    )
    qk = torch.cat((turned.real, turned.imag), -1).flatten(1).to(qkv.dtype)
    return (*qk.split((q_size, kv_size), -1), value)
