"""xformers' kernel for a prompt. Its masks and its checks of the inputs are the real ones."""

import torch
from xformers.ops import fmha

from support.gpu import capability
from support.gpu.kernels import FLOATS, check, kernel
from support.gpu.scores import attend


@kernel("xformers")
def simulated_attention(q, k, v, mask, scale):
    check(q.dtype in FLOATS, f"dtype={q.dtype} is not supported")
    check(q.dtype != torch.bfloat16 or capability() >= (8, 0), "bf16 is only supported on A100+")
    check(q.shape[-1] * q.element_size() % 16 == 0, "a head is not aligned to 16 bytes")
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (x.flatten(2, -2) for x in (q, k, v))
    masks = [None] * len(q) if mask is None else mask.expand(len(q), -1, -1, -1)
    parts = [attend(*own, scale, bias=bias)[0] for *own, bias in zip(q, k, v, masks)]
    return torch.stack(parts).view(shape)


def _forward(inputs, op):
    inputs.validate_inputs()
    shape = inputs.normalize_bmhk()
    check(not inputs.p, "dropout is not simulated")
    q, k, v, mask = inputs.query, inputs.key, inputs.value, inputs.attn_bias
    if isinstance(mask, fmha.attn_bias.LowerTriangularMaskWithTensorBias):
        mask = mask.materialize(mask.shape, device=q.device).flatten(1, -3)
    elif isinstance(mask, fmha.AttentionBias):
        mask = mask.materialize((1, 1, q.shape[1], k.shape[1]), device=q.device)
    return torch.ops.xformers.simulated_attention(q, k, v, mask, inputs.scale_float).reshape(shape)


fmha._memory_efficient_attention_forward = _forward
