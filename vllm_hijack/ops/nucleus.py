"""Top-k and top-p without sorting a whole vocabulary."""

from __future__ import annotations

import numpy as np
import torch

# Tokens are binned by how far their logit is below the best. The last bin takes all past 32.
_BINS_PER_UNIT, _LAST_BIN = 64, 2048


def lowest_kept(logits: torch.Tensor, top_k: int, top_p: float) -> float:
    """The least logit of one row that survives top-k and then top-p. A `top_k` of -1 keeps all."""
    limited = 0 < top_k < len(logits)
    if limited:
        least = logits.topk(top_k).values[-1]
        logits = logits[logits >= least]  # with any that tie
    if top_p >= 1 or not len(logits):
        return float(least) if limited else -torch.inf
    values = logits.numpy()
    if not np.isfinite(best := values.max()):
        return float(best)
    weights = np.exp(values - best)
    bins = (np.minimum(best - values, _LAST_BIN / _BINS_PER_UNIT) * _BINS_PER_UNIT).astype(np.intp)
    mass = np.bincount(bins, weights).cumsum()
    # Only the bin in which the mass reaches top_p needs an order.
    edge = mass.searchsorted(wanted := top_p * mass[-1])
    inside = np.sort(values[bins == edge])[::-1]
    reached = np.exp(inside - best).cumsum(dtype=np.float64) + (mass[edge - 1] if edge else 0)
    return float(inside[min(reached.searchsorted(wanted), len(inside) - 1)])
