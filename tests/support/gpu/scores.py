"""The arithmetic that the stand-ins for attention share."""

import torch


def attend(q, k, v, scale, window=(-1, -1), cap=0.0, slopes=None, bias=None):
    """One sequence's result and log-sum-exp. Its last query lines up with its last key.

    A query sees `window[0]` keys before its own and `window[1]` after. -1 is all of them.
    """
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if slopes is not None:
        scores -= slopes[:, None, None] * behind.abs()
    if bias is not None:
        scores += bias
    for limit, distance in zip(window, (behind, -behind)):
        if limit >= 0:
            scores.masked_fill_(distance > limit, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)
