"""Quantise a matrix as it loads, by rounding each weight to the nearest level."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hijack.checkpoint.quantised.codes import FP4, FP8, INT8
from vllm_hijack.checkpoint.quantised.stored import Source
from vllm_hijack.ops.quantised import Form, Levels, Scaling

_GROUP, _BLOCK, _LARGEST_FP8 = 32, 128, 448
_TINY = 1e-30


def rounded(weight: Tensor, method: str) -> Source:
    """`method` is one of `scheme.AT_LOAD`."""
    weight, (rows, inputs) = weight.cpu(), weight.shape
    tops = _fp8_tops(weight, method) if method.startswith("fp8") else None

    def read(some: Tensor) -> Levels:
        own = weight[some].float()
        if tops is not None:
            return _fp8(own, tops[some], _BLOCK if method == "fp8_per_block" else inputs)
        if method == "int8_per_channel_weight_only":
            return _int8(own, inputs)
        return {"int4": _int4, "int8": _int8, "mxfp4": _mxfp4}[method](own, _GROUP)

    return Source(rows, inputs, read)


def _grouped(weight: Tensor, group: int) -> Tensor:
    return pad(weight, (0, -weight.shape[1] % group)).unflatten(1, (-1, group))


def _levels(form: Form, codes: Tensor, scaling: Scaling, like: Tensor) -> Levels:
    own = scaling.map(lambda each: each.squeeze(2))
    return Levels(form, codes.flatten(1)[:, : like.shape[1]], own, codes.shape[2])


def _int4(weight: Tensor, group: int) -> Levels:
    groups = _grouped(weight, group)
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=_TINY).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).byte()
    return _levels(Form(4), codes, Scaling(scales, zeros=zeros.char()), weight)


def _int8(weight: Tensor, group: int) -> Levels:
    groups = _grouped(weight, group)
    scales = (groups.abs().amax(2, True) / 127).clamp(min=_TINY).bfloat16()
    codes = ((groups / scales).round().clamp(-128, 127) + 128).byte()
    return _levels(INT8, codes, Scaling(scales), weight)


def _mxfp4(weight: Tensor, group: int) -> Levels:
    groups, levels = _grouped(weight, group), torch.tensor(FP4.table[:8]) - FP4.zero
    scales = torch.exp2(groups.abs().amax(2, True).clamp(min=_TINY).log2().floor() - 3)
    sizes = torch.bucketize(groups.abs() / scales, (levels[1:] + levels[:-1]).float() / 2)
    return _levels(FP4, (sizes + 8 * (groups < 0)).byte(), Scaling(scales.bfloat16()), weight)


def _fp8_tops(weight: Tensor, method: str) -> Tensor:
    """For each row and group, the largest magnitude among the weights that share its scale."""
    height = {"fp8_per_channel": 1, "fp8_per_block": _BLOCK}.get(method, len(weight))
    groups = weight.split(_BLOCK if method == "fp8_per_block" else weight.shape[1], 1)
    tops = torch.stack([own.amax(1).maximum(-own.amin(1)) for own in groups], 1).float()
    return _grouped(tops.T, height).amax(2).T.repeat_interleave(height, 0)


def _fp8(weight: Tensor, tops: Tensor, group: int) -> Levels:
    scales = (tops[:, :, None] / _LARGEST_FP8).clamp(min=_TINY)
    scaled = (_grouped(weight, group) / scales).clamp(-_LARGEST_FP8, _LARGEST_FP8)
    return _levels(FP8, scaled.to(torch.float8_e4m3fn).view(torch.uint8), Scaling(scales), weight)
