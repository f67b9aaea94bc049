"""Find the parameters that a checkpoint left unfilled, whichever way a class loads them.

Before the load, the first row and the first column of each matrix get a value that no weight has.
A shard is a band of whole rows or whole columns, so a missing one leaves some of that value behind.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from vllm_hijack import families

# One quantised value may equal the mark by chance. So many in a row do not.
_RUN = 16
# A mark in every row would make all weights resident before the first is read. No shard of so tall
# a matrix has so few rows.
_TALL, _SPARSE = 1024, 16

# What a quantised layer can't do without. Its other parameters are scratch space, or have a default
# that its method reads. One scale may stand for all the shards of a projection.
_PAYLOAD = re.compile(r"(w13_|w2_)?(q?weight|weight_packed|scales)|bias|codes|codebooks|B|B_24|s")
_SCALES = ("weight_scale", "input_scale")

_SHARDS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Marks:
    """Marks a model's parameters when it is made, and tells afterwards which still bear them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._scales: dict[str, torch.Tensor] = {}
        self._marked = set()
        for name, data in _required(model):
            if data.is_meta:
                continue
            self._marked.add(name)
            if name.endswith(_SCALES):
                self._scales[name] = data.clone()
            for line in _lines(data):
                line.fill_(_mark(line))

    def unfilled(self) -> list[str]:
        names = []
        for name, data in _required(self._model):
            if name in self._scales:
                left = data == _mark(data)
                if left.all() or (data.dim() > 1 and left.any()):
                    names.append(name)
                data.copy_(torch.where(left, self._scales[name], data))
            elif data.is_meta or (name in self._marked and any(map(_is_marked, _lines(data)))):
                names.append(name)
        return names


def absent_shards(parameter: str, tensors: Collection[str]) -> list[str]:
    """The tensors that a fused parameter lacks, going by the names of those that it got."""
    owner, _, leaf = parameter.rpartition(".")
    parent, _, module = owner.rpartition(".")
    expected = {f"{parent}.{shard}.{leaf}" for shard in _SHARDS.get(module, ())}
    if module == "experts":
        pattern = re.compile(rf"{re.escape(owner)}\.(\d+)\.(.+)")
        found = [match for match in map(pattern.fullmatch, tensors) if match]
        count = max((int(match[1]) + 1 for match in found), default=0)
        parts = {match[2] for match in found}
        expected = {f"{owner}.{index}.{part}" for index in range(count) for part in parts}
    return [] if expected.isdisjoint(tensors) else sorted(expected.difference(tensors))


def _required(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    package, _, family = type(model).__module__.rpartition(".")
    optional = package == "vllm.model_executor.models" and families.by_module(family).unstored
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or (optional and re.search(optional, name)):
            continue  # GGUF's parameters have no shape before they are loaded
        owner, _, leaf = name.rpartition(".")
        method = getattr(model.get_submodule(owner), "quant_method", None)
        data = parameter.data  # which has no values while it is `Awaited`
        if data.numel() and not parameter.is_meta and (method is None or _needs(method, leaf)):
            yield name, data.view(torch.uint8) if data.element_size() == 1 else data


def _needs(method: Any, leaf: str) -> bool:
    config = getattr(method, "quant_config", None)
    if leaf == "g_idx":
        return bool(getattr(config, "desc_act", False))
    if leaf == "qzeros":
        return not getattr(config, "is_sym", False)
    return leaf in _SCALES or bool(_PAYLOAD.fullmatch(leaf))


def _lines(data: torch.Tensor) -> list[torch.Tensor]:
    if data.dim() < 2:
        return [torch.atleast_1d(data)]
    step = _SPARSE if data.is_floating_point() and data.shape[-2] >= _TALL else 1
    return [data[..., ::step, 0], data[..., 0, :]]


def _mark(data: torch.Tensor) -> float:
    if data.is_floating_point():
        return torch.tensor(0.75 * torch.finfo(data.dtype).min, dtype=data.dtype).item()
    return -89 if data.dtype.is_signed else 167


def _is_marked(line: torch.Tensor) -> bool:
    left = (line == _mark(line)).flatten()
    if line.is_floating_point():
        return bool(left.any())
    return len(left) >= _RUN and bool(left.unfold(0, _RUN, _RUN // 2).all(-1).any())
