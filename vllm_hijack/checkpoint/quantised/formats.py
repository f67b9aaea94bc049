"""Join the tensors that stand for one quantised matrix, in safetensors or PyTorch files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_hijack.checkpoint.quantised.codes import FP4, FP8, INT8, powers_of_two
from vllm_hijack.checkpoint.quantised.scheme import Scheme
from vllm_hijack.checkpoint.quantised.stored import Source, Stored
from vllm_hijack.checkpoint.tensors import Check
from vllm_hijack.ops.quantised import Form, Levels, Scaling, fields

_PART = re.compile(
    r"(.+)\.(q?weight|qzeros|scales|g_idx|weight_(?:packed|scale|scale_inv|global_scale|shape|"
    r"zero_point|g_idx))|(.+_proj)(_blocks|_scales)"
)
_MAIN = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv", "_blocks"}
# For quantised activations and caches. Both stay as they are here.
_UNUSED = re.compile(
    r"\.((input|output|k|v|kv|q|prob)_(scale|zero_point|global_scale|scale_ub)|activation_scale)$"
)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Unreadable(Exception):
    """The rest of a sentence that begins with a layer's name."""


def joined(
    weights: Iterable[tuple[str, Tensor]], names: Collection[str], scheme: Scheme
) -> Iterator[tuple[str, Tensor]]:
    """The tensors under an unquantised checkpoint's names. `names` are those of all its files."""
    leaves: dict[str, set[str]] = {}
    for module, leaf in filter(None, map(_place, names)):
        leaves.setdefault(module, set()).add(leaf)
    waiting: dict[str, dict[str, Tensor]] = {m: {} for m, own in leaves.items() if own & _MAIN}
    check = Check(f"the {scheme.method} format")
    for name, tensor in weights:
        module, leaf = _place(name) or ("", "")
        if module in waiting:
            waiting[module][leaf] = tensor
            if waiting[module].keys() == leaves[module]:
                yield _matrix(module, waiting.pop(module), scheme, check)
        elif leaf == "weight" and tensor.dim() > 1 and tensor.element_size() == 1:
            check.missing.append(f"{module}.weight_scale")
        elif leaf == "scales" and scheme.method == "awq" and leaves[module] == {leaf}:
            check.others.append(f"{name} scales an activation, which the portable runtime can't")
        elif not _UNUSED.search(name):
            yield name, tensor
        check.finish()


def _place(name: str) -> tuple[str, str] | None:
    found = _PART.fullmatch(name)
    return found and (found[1] or found[3], found[2] or found[4])


def _matrix(module: str, parts: dict[str, Tensor], scheme: Scheme, check: Check) -> Any:
    try:
        if "_blocks" in parts:
            return module, _experts(parts["_blocks"], parts["_scales"])
        source = (_columns if "qweight" in parts else _rows)(parts, scheme)
        source.read(torch.tensor([0, source.rows - 1])).floats()  # so that a fault is named here
        return f"{module}.weight", Stored.of(source)
    except KeyError as error:
        check.missing.append(module + re.sub(r"^(?!_)", ".", error.args[0]))
    except _Unreadable as error:
        check.others.append(f"{module} {error}")
    except (IndexError, RuntimeError, ValueError, ZeroDivisionError):
        shapes = ", ".join(f"{leaf} {list(own.shape)}" for leaf, own in parts.items())
        check.others.append(f"the shapes in {module} don't agree ({shapes})")
    return check.finish()


def _size_of(count: int, whole: int, sizes: tuple[int, ...]) -> int:
    """The size of each of `count` groups, of which the last may be cut short."""
    for size in (whole, 1, *sizes):
        if -(-whole // size) == count:
            return size
    raise _Unreadable(f"has {count} scales for {whole} weights, and not one for each {sizes}")


def _groups(order: Tensor | None, count: int, inputs: int, scheme: Scheme) -> int | Tensor:
    if order is None or order.eq(-1).all():
        return _size_of(count, inputs, scheme.groups)
    if order.shape != (inputs,) or not 0 <= order.min() <= order.max() < count:
        raise _Unreadable(f"has a g_idx that doesn't put {inputs} inputs into {count} groups")
    return order.long()


def _centred(zeros: Tensor, form: Form) -> Tensor | None:
    """Zero points as they differ from the form's, unless none does."""
    own = (zeros.short() - form.zero).char()
    return own if own.any() else None


def _columns(parts: dict[str, Tensor], scheme: Scheme) -> Source:
    """GPTQ and AWQ, which both store a matrix transposed."""
    packed, scales, zeros = parts["qweight"], parts["scales"].T, parts["qzeros"]
    rows, count = scales.shape
    bits, is_awq = 32 * zeros.shape[1] // rows, scheme.method == "awq"
    if scheme.method not in ("gptq", "awq") or bits not in ((4,) if is_awq else (2, 4, 8)):
        raise _Unreadable(f"has a qweight of {bits} bits")
    expected = len(packed), rows // 8 if is_awq else rows
    if (packed.dtype, packed.shape, len(zeros)) != (torch.int32, expected, count):
        raise ValueError
    form, inputs = Form(bits, 2 ** (bits - 1)), len(packed) * (1 if is_awq else 32 // bits)
    order = parts["g_idx"] if scheme.needs_order else parts.get("g_idx")
    group, places = _groups(order, count, inputs, scheme), torch.arange(rows)
    if is_awq:
        places = places // 8 * 8 + torch.tensor(_AWQ_ORDER)[places % 8]
    points = (fields(zeros, bits).T[places] + int(scheme.zeros_less_one)) & (2**bits - 1)
    scaling = Scaling(scales, zeros=_centred(points, form))

    def read(some: Tensor) -> Levels:
        if is_awq:
            at = places[some]
            codes = (packed.view(torch.uint8).T[at // 2] >> (at % 2 * 4).byte()[:, None]) & 15
        else:
            codes = fields(packed.T[some], bits)
        return Levels(form, codes, scaling.map(lambda own: own[some]), group)

    return Source(rows, inputs, read)


def _rows(parts: dict[str, Tensor], scheme: Scheme) -> Source:
    """FP8, and all that compressed-tensors writes."""
    packed = parts["weight_packed" if "weight_packed" in parts else "weight"]
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    (rows, inputs), form = packed.shape, _form(packed, parts)
    inputs = (
        int(parts["weight_shape"][1]) if packed.dtype == torch.int32 else inputs * 8 // form.bits
    )
    if scales.dtype == torch.uint8:
        scales = powers_of_two(scales, -1 if form.table else 0)
    elif form.table:
        scales = scales.half() / 2 if scales.element_size() == 1 else scales.float() / 2
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    if scales.dtype not in _FLOATS:
        raise _Unreadable(f"has scales in {scales.dtype}")
    height, count = _size_of(len(scales), rows, scheme.blocks), scales.shape[1]
    group = _groups(parts.get("weight_g_idx"), count, inputs, scheme)
    scaling = Scaling(scales, zeros=_zero_points(parts.get("weight_zero_point"), form, scales))
    if (overall := parts.get("weight_global_scale")) is not None:
        scaling = Scaling((1 / overall.float()).reshape(1, 1).expand(len(scales), 1), scales)
        form = form._replace(span=count)

    def read(some: Tensor) -> Levels:
        codes = fields(packed.view(torch.uint8)[some], form.bits)[:, :inputs]
        own = scaling.map(lambda each: each[some // height])
        if packed.dtype == torch.int8:
            codes = codes ^ 128
        elif form.fp8:  # the kernels have no code for a NaN, so its row's scales carry it
            lost = (codes & 127).amax(1, keepdim=True) == 127
            own = own._replace(scales=own.scales.masked_fill(lost, torch.nan))
        return Levels(form, codes, own, group)

    return Source(rows, inputs, read)


def _form(packed: Tensor, parts: dict[str, Tensor]) -> Form:
    if packed.dtype == torch.int32:
        rows, inputs = parts["weight_shape"].tolist()
        widths = [bits for bits in (8, 4, 2) if packed.shape == (rows, -(-inputs * bits // 32))]
        return Form(widths[0], 2 ** (widths[0] - 1))
    if packed.dtype == torch.uint8 and "weight_packed" in parts:
        return FP4
    if form := {torch.int8: INT8, torch.float8_e4m3fn: FP8}.get(packed.dtype):
        return form
    raise _Unreadable(f"has a scale, but weights in {packed.dtype}")


def _zero_points(zeros: Tensor | None, form: Form, scales: Tensor) -> Tensor | None:
    if zeros is None:
        return None
    if zeros.dtype == torch.int32 and zeros.shape != scales.shape:  # packed down the rows
        return _centred(fields(zeros.T, form.bits).T[: len(scales)].view_as(scales), form)
    if not zeros.float().any():
        return None
    if form.fp8 or form.table:
        raise _Unreadable("has zero points for weights that are floats")
    return zeros.char().view_as(scales)


def _experts(blocks: Tensor, exponents: Tensor) -> Tensor:
    """gpt-oss's MXFP4. transformers holds each expert's matrix transposed."""
    count, rows, groups, size = blocks.shape
    if (size, exponents.shape, blocks.dtype) != (16, blocks.shape[:3], torch.uint8):
        raise ValueError
    blocks, exponents = blocks.flatten(0, 1).flatten(1), exponents.flatten(0, 1)

    def read(some: Tensor) -> Levels:
        return Levels(FP4, fields(blocks[some], 4), Scaling(powers_of_two(exponents[some], -1)), 32)

    return Stored.of(Source(count * rows, 32 * groups, read)).view(count, rows, -1).mT
