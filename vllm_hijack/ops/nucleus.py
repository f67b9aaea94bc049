"""Top-k and top-p without sorting a whole vocabulary, where the likeliest few decide."""

from __future__ import annotations

import numpy as np
import torch

CANDIDATES = 512


def lowest_kept(logits: torch.Tensor, top_k: int, top_p: float) -> float:
    """The least logit of one row that survives top-k and then top-p. A `top_k` of -1 keeps all."""
    limited = 0 < top_k < len(logits)
    if limited:
        least = logits.topk(top_k).values[-1]
        logits = logits[logits >= least]  # with any that tie
    if top_p >= 1 or not len(logits):
        return float(least) if limited else -torch.inf
    total = logits.logsumexp(0)
    for count in (min(CANDIDATES, len(logits)), len(logits)):
        # NumPy sorts several times as fast as torch, which also keeps track of the indices.
        whole = count == len(logits)
        best = -torch.from_numpy(np.sort(-logits.numpy())) if whole else logits.topk(count).values
        needed = int(((best - total).exp().cumsum(0) < top_p).sum()) + 1
        if needed <= count:
            break
    return float(best[min(needed, count) - 1])
