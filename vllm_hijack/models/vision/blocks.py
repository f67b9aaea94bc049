"""Attention for an image whose tokens all see each other, as in Gemma 3.

Every kernel beneath vLLM's layer is causal. So the layer runs as usual, which fills the cache, and
the image's rows are then computed again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vllm_hijack.models.backend.plan import Layer
from vllm_hijack.models.vision.plan import Reach, Sights
from vllm_hijack.ops.widened import widening
from vllm_hijack.runtime.gpu.layers import read_cache


def visible(
    queries: Tensor, keys: Tensor, block: tuple[int, int], window: int | None, reach: Reach
) -> Tensor:
    """`[queries, keys]`, for queries within the block."""
    near = keys > queries[:, None] - (window or block[1])
    return (keys < block[1]) & (near | (keys >= block[0]) if reach == "whole" else near)


def redo(
    output: Tensor,
    step: list[Tensor],
    sights: Sights,
    layer: Layer,
    reach: Reach,
    attention: Any,
    cache: Tensor,
) -> None:
    """Overwrite the images' rows of `output`. It and the `step` are `[tokens, heads, size]`."""
    query, key, value = step
    for span in sights.spans:
        offset = span.row - span.start
        for start, stop in span.seen.blocks:
            first = max(start, span.start)  # a cached prefix may end within the image
            oldest = min(max(first + 1 - (layer.window or stop), 0), start)
            keys = torch.arange(oldest, stop, device=query.device)
            if oldest >= span.start:
                k, v = key[keys + offset], value[keys + offset]
            else:
                k, v = read_cache(attention, cache, span.table, keys, key.shape[1:])
            rows, shared = slice(first + offset, stop + offset), query.shape[1] // key.shape[1]
            q, k, v = (
                own.transpose(0, 1)[None]
                for own in (query[rows], *(x.repeat_interleave(shared, 1) for x in (k, v)))
            )
            mask = visible(keys[first - oldest :], keys, (start, stop), layer.window, reach)
            with widening(q.dtype, q.device):
                result = scaled_dot_product_attention(q, k, v, mask, scale=layer.scale)
            output[rows] = result[0].transpose(0, 1)
