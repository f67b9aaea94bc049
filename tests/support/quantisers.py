"""Write checkpoints in the quantised formats, each with the plain one that it stands for.

Nothing here uses the code that reads them. `scripts/test-quantisers` has the formats' own tools.
"""

import re
from functools import partial
from typing import Any, NamedTuple

import torch

from support.awq import SHIFTS
from support.native import variant

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
#: Embeddings, heads, routers and the like, which quantisers leave as they are.
PLAIN = r"embed|wte|wpe|lm_head|norm|conv|\.(gate|shared_expert_gate|router(\.layer)?)\.weight"


class Format(NamedTuple):
    config: dict
    #: From a weight to the tensors that are stored, by their last name, and what they stand for.
    quantise: Any


def _words(codes, bits):
    """Whole numbers along the last axis, in int32 from the lowest bits up."""
    each = 32 // bits
    padded = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % each))
    return (padded.unflatten(-1, (-1, each)) << torch.arange(0, 32, bits)).sum(-1).int()


def _affine(weight, bits, group, symmetric, shuffled=False):
    inputs, top = weight.shape[1], 2**bits - 1
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (group or inputs)
    parts = [weight[:, groups == number] for number in groups.unique()]
    scales = torch.stack([part.abs().amax(1) * 2 / top for part in parts], 1).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    zeros += 0 if symmetric else torch.randint(-1, 2, scales.shape)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, group=32, sym=False, desc_act=False, v2=False):
    def quantise(weight):
        codes, scales, zeros, groups, meant = _affine(weight, bits, group, sym, desc_act)
        stored = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(not v2), bits)}
        return {**stored, "scales": scales.T, "g_idx": groups}, meant

    config = {"bits": bits, "group_size": group or -1, "sym": sym, "desc_act": desc_act}
    version = "gptq_v2" if v2 else "gptq"
    return Format({"quant_method": "gptq", "checkpoint_format": version, **config}, quantise)


def awq(group=32):
    def pack(x):
        return (x.T.long().unflatten(1, (-1, 8)) << torch.tensor(SHIFTS)).sum(-1).int()

    def quantise(weight):
        codes, scales, zeros, _, meant = _affine(weight, 4, group, symmetric=False)
        return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, meant

    config = {"bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return Format({"quant_method": "awq", **config}, quantise)


def _in_fp8(height, width, name, weight):
    rows, columns = (
        torch.arange(size) // (own or size) for size, own in zip(weight.shape, (height, width))
    )
    scales = (1 + torch.rand(rows[-1] + 1, columns[-1] + 1)) * weight.abs().max() / 448
    codes = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
    stored = {"weight": codes, name: scales if height else scales[0, 0]}
    return {**stored, "input_scale": torch.tensor(0.5)}, codes.float() * scales[rows][:, columns]


def fp8(block=None):
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    name = "weight_scale_inv" if block else "weight_scale"
    return Format(config, partial(_in_fp8, *block or (None, None), name))


def _compressed(kind, quantise, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}
    return Format(config, quantise)


def packed(bits=4, group=32, symmetric=True, shuffled=False):
    def quantise(weight):
        codes, scales, zeros, groups, meant = _affine(weight, bits, group, symmetric, shuffled)
        stored = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(weight.shape)
        stored.update({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T})
        return {**stored, **({"weight_g_idx": groups} if shuffled else {})}, meant

    return _compressed("pack-quantized", quantise, num_bits=bits, group_size=group)


def _in_int8(weight):
    codes, scales, _, _, meant = _affine(weight, 8, None, symmetric=True)
    return {"weight": (codes - 128).char(), "weight_scale": scales}, meant


def _in_fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread)[..., None] - _FP4).abs().argmin(-1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), _FP4[codes] * spread


def _in_mxfp4(weight):
    exponents = weight.unflatten(1, (-1, 32)).abs().amax(2).log2().floor() - 2
    codes, meant = _in_fp4(weight, 2**exponents)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, meant


def _in_nvfp4(weight):
    overall = 448 * 6 / weight.abs().max()
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) * overall / 6.01).to(torch.float8_e4m3fn)
    codes, meant = _in_fp4(weight, scales.float() / overall)
    stored = {"weight_packed": codes, "weight_scale": scales}
    return {**stored, "weight_global_scale": overall[None]}, meant


FORMATS = {
    "gptq-4": gptq(sym=True),
    "gptq-4-act-order": gptq(desc_act=True),
    "gptq-4-short-last-group": gptq(group=64),
    "gptq-8-v2": gptq(8, group=None, v2=True),
    "gptq-2": gptq(2, group=16),
    "awq": awq(),
    "fp8-tensor": fp8(),
    "fp8-block": fp8((48, 64)),
    "fp8-channel": _compressed("float-quantized", partial(_in_fp8, 1, None, "weight_scale")),
    "w4a16": packed(),
    "w4a16-asymmetric-act-order": packed(symmetric=False, shuffled=True),
    "w8a16": packed(8, symmetric=False),
    "w8a8": _compressed("int-quantized", _in_int8, num_bits=8),
    "mxfp4": _compressed("mxfp4-pack-quantized", _in_mxfp4, num_bits=4, group_size=32),
    "nvfp4": _compressed("nvfp4-pack-quantized", _in_nvfp4, num_bits=4, group_size=16),
}


def _layers(form, plain, name, tensor):
    if tensor.dim() != 2 or not name.endswith(".weight") or re.search(plain, name):
        return None
    stored, meant = form.quantise(tensor.float())
    return {name.removesuffix("weight") + leaf: own for leaf, own in stored.items()}, meant


def _stacked_experts(name, tensor):
    if not name.endswith("_proj"):
        return None
    count, inputs, rows = tensor.shape
    stored, meant = _in_mxfp4(tensor.mT.flatten(0, 1))
    blocks = {f"{name}_blocks": stored["weight_packed"].view(count, rows, -1, 16)}
    scales = {f"{name}_scales": stored["weight_scale"].view(count, rows, -1)}
    return {**blocks, **scales}, meant.view(count, rows, inputs).mT


def save(folder, source, form, plain=PLAIN):
    """The quantised checkpoint's folder, and the plain one's. `form` may be "gpt-oss"."""
    form, meant = FORMATS.get(form, form) if isinstance(form, str) else form, {}
    quantise = _stacked_experts if form == "gpt-oss" else partial(_layers, form, plain)

    def change(tensors):
        torch.manual_seed(0)
        result = {}
        for name, tensor in tensors.items():
            stored, meant[name] = quantise(name, tensor) or ({name: tensor}, tensor)
            result.update(stored)
        return result

    config = {"quant_method": "mxfp4"} if form == "gpt-oss" else form.config
    quantised = variant(folder / "quantised", source, change, quantization_config=config)
    return quantised, variant(folder / "meant", source, lambda _: meant)
