"""vLLM's own kernel for decoding. It has no window, soft cap or sinks."""

import torch

from support.gpu import kernels
from support.gpu.kernels import check, from_cache, kernel, typed, within
from support.gpu.scores import attend
from support.releases import since

_HEAD_SIZES = (64, 80, 96, 112, 120, 128, 192, 256, *[32] * since("0.6.4"))


@kernel("_C")
def paged_attention_v1(
    out, query, keys, values, kv_heads, scale, tables, lengths, size, longest, slopes, kind, *more
):
    k_scale, v_scale, _, _, sparse_stride, *_ = more
    check(query.shape[2] in _HEAD_SIZES, f"Unsupported head size: {query.shape[2]}")
    check(size in (8, 16, 32), f"Unsupported block size: {size}")
    check(sparse_stride <= 1, "block-sparse attention is not simulated")
    check(query.dtype in kernels.FLOATS and kv_heads == keys.shape[1], "Unsupported input")
    typed(query.dtype if kind == "auto" else torch.uint8, keys, values)
    typed(torch.int32, tables, lengths)
    query, out = kernels.heads_of(query), kernels.rows(out).view(out.shape)
    for row, (table, length) in enumerate(zip(kernels.rows(tables), lengths.tolist())):
        # Shared memory is sized by `longest`.
        check(length <= min(-(-longest // size), len(table)) * size, "an illegal address")
        blocks = within(table[: -(-length // size)], len(keys))
        k = from_cache(keys[blocks].permute(0, 3, 1, 2, 4).flatten(3), kind, k_scale)
        v = from_cache(values[blocks].permute(0, 3, 1, 2), kind, v_scale)
        k, v = (x.flatten(0, 1)[:length] for x in (k, v))
        out[row] = attend(query[row, None], k, v, scale, slopes=slopes)[0][0]


@kernel("_C")
def paged_attention_v2(out, sums, maxima, parts, *arguments):
    paged_attention_v1(out, *arguments)
