"""Low-rank updates, with another adapter for each row."""

from __future__ import annotations

import torch

#: For each adapter in a step: its index, and the rows that use it.
Groups = list[tuple[int, torch.Tensor]]


def group_rows(adapters: torch.Tensor) -> Groups:
    """Group rows by their adapter's index. Rows with -1 have none."""
    used = [index for index in adapters.unique().tolist() if index >= 0]
    return [(index, (adapters == index).nonzero().flatten()) for index in used]


def add_products_(
    output: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, groups: Groups, scale: float = 1
) -> None:
    """`output[row] += scale * weights[adapter] @ x[row]`, with `weights[adapters, out, in]`."""
    for adapter, rows in groups:
        product = x.index_select(0, rows).float() @ weights[adapter].float().T
        output.index_add_(0, rows, product.to(output.dtype), alpha=scale)
