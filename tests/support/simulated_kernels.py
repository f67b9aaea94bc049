"""PyTorch stand-ins for CUDA kernels, by their documented contracts. vLLM's code above is real."""

from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from unittest import mock

import torch

from support.releases import since


def _attend(q, k, v, softmax_scale, causal, window_size=(-1, -1), softcap=0, alibi_slopes=None):
    window_size = window_size or (-1, -1)
    assert causal
    assert not softcap
    assert alibi_slopes is None
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) | ((behind > window_size[0]) & (window_size[0] >= 0))
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) * softmax_scale
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def _paged(cache, table, length):
    assert table.dtype == torch.int32
    return cache[table].flatten(0, 1)[:length]


def _varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=None, **rest
):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    counts, lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert max(counts) <= max_seqlen_q
    assert max(lengths) <= max_seqlen_k
    if block_table is None:
        k, v = k.split(lengths), v.split(lengths)
    else:
        k, v = ([_paged(x, *own) for own in zip(block_table, lengths)] for x in (k, v))
    return torch.cat([_attend(*own, **rest) for own in zip(q.split(counts), k, v)])


def _with_kvcache(q, k_cache, v_cache, cache_seqlens, block_table, **rest):
    assert cache_seqlens.dtype == torch.int32
    return torch.stack(
        [
            _attend(own, _paged(k_cache, *where), _paged(v_cache, *where), **rest)
            for own, *where in zip(q, block_table, cache_seqlens)
        ]
    )


def _store(key, value, key_cache, value_cache, slots, *_):
    key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots] = key, value


@contextmanager
def gpu_attention(name="flash_attn.FlashAttentionBackend"):
    """Run the `cpu` profile's engines on one of vLLM's GPU backends."""
    backend = resolve_name(f"vllm.attention.backends.{name}")
    stand_ins = {"vllm_hijack.runtime.attention.PortableBackend": backend}
    imported = "vllm.attention.backends.flash_attn." + ("" if since("0.6.3") else "_")
    for owner in ("vllm.vllm_flash_attn.", imported):
        stand_ins[f"{owner}flash_attn_varlen_func"] = _varlen
        stand_ins[f"{owner}flash_attn_with_kvcache"] = _with_kvcache
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in))
        ops = torch.ops._C_cache_ops
        stack.enter_context(mock.patch.object(ops, "reshape_and_cache_flash", _store, create=True))
        if since("0.6.4"):  # there the op that calls the kernels is registered for CUDA alone
            unified = resolve_name("vllm.attention.backends.flash_attn.unified_flash_attention")
            stack.enter_context(mock.patch.object(torch.ops.vllm, unified.__name__, unified))
        yield


# AWQ packs eight 4-bit columns into an int32, in this order.
_SHIFTS = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)


def awq_quantise(weight, group):
    """The tensors that AutoAWQ saves for a projection, and the weight that they stand for."""
    groups = weight.T.unflatten(0, (-1, group))
    scales = (groups.abs().amax(1) / 7).half()
    levels = (groups / scales[:, None]).round().flatten(0, 1).int() + 8

    def pack(x):
        return (x.unflatten(1, (-1, 8)) << _SHIFTS).sum(-1).int()

    zeros = pack(torch.full_like(scales, 8, dtype=torch.int32))
    stored = {"qweight": pack(levels), "qzeros": zeros, "scales": scales}
    return stored, _awq_weight(**stored).T


def _awq_weight(qweight, scales, qzeros):
    levels, zeros = ((x[..., None] >> _SHIFTS & 15).flatten(1) for x in (qweight, qzeros))
    groups = levels.unflatten(0, (len(scales), -1)) - zeros[:, None]
    return (groups * scales[:, None].float()).flatten(0, 1)


def awq_kernels():
    def gemm(x, qweight, scales, qzeros, pack_factor):
        return (x.float() @ _awq_weight(qweight, scales, qzeros)).to(x.dtype)

    return mock.patch("vllm._custom_ops.awq_gemm", gemm)
