"""The gated delta rule of linear attention, in float32, on PyTorch ops.

Each head keeps a matrix `S` of `[key_size, value_size]`. For one token:

    S = exp(decay) * S
    S = S + outer(key, rate * (value - key @ S))
    output = query @ S

Query, key and value are `[tokens, heads, size]`, and decay and rate are `[tokens, heads]`.
"""

from __future__ import annotations

import torch
from torch import Tensor

#: Tokens whose updates are solved for at once.
CHUNK = 64


def scan_(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor
) -> Tensor:
    """The outputs for consecutive tokens of one sequence, whose `state` moves on in place."""
    outputs = []
    by_head = (own.transpose(0, 1).split(CHUNK, 1) for own in (query, key, value, decay, rate))
    for q, k, v, g, b in zip(*by_head):
        total, b = g.cumsum(1)[..., None], b[..., None]
        # How much of token j's update is left at token i. Masked first, or it could overflow.
        left = (total - total.mT).tril().exp().tril()
        targets = b * (v - total.exp() * k @ state)
        updates = torch.linalg.solve_triangular(
            b * k @ k.mT * left, targets, upper=False, unitriangular=True
        )
        outputs.append(total.exp() * q @ state + (q @ k.mT * left) @ updates)
        last = total[:, -1:]
        state.mul_(last.exp()).baddbmm_((k * (last - total).exp()).mT, updates)
    return torch.cat(outputs, 1).transpose(0, 1)


def step_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rate: Tensor,
    pool: Tensor,
    slots: Tensor,
) -> Tensor:
    """The outputs for one token of each sequence, whose states are in these slots of the pool."""
    given = torch.stack((key, query), -2), value, decay.exp()[..., None], rate[..., None]
    if pool.is_cpu:
        # One state fits the processor's cache, and a gathered batch of them doesn't.
        return torch.stack(list(map(_step_, *given, (pool[slot] for slot in slots.tolist()))))
    states = pool[slots]
    output = _step_(*given, states)
    pool[slots] = states
    return output


def _step_(pair: Tensor, value: Tensor, kept: Tensor, rate: Tensor, state: Tensor) -> Tensor:
    """Key and query read the old state together, so it is read once and written once."""
    key, query = pair.unbind(-2)
    recalled, output = (pair @ state * kept[..., None]).unbind(-2)
    update = rate * (value - recalled)
    state.mul_(kept[..., None]).addcmul_(key[..., None], update[..., None, :])
    return output + (query * key).sum(-1, keepdim=True) * update
