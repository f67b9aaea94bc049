"""Stream a checkpoint's tensors into a Hugging Face model, one at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from vllm_hijack.checkpoint.heads import same
from vllm_hijack.checkpoint.tensors import Check
from vllm_hijack.core.log import logger
from vllm_hijack.models.backend.build import fill
from vllm_hijack.models.backend.sharding import Linear

_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


def allocate(model: Any) -> None:
    """Give an empty model uninitialised parameters, on the default device."""
    dtype = torch.get_default_dtype()
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        wide.update(model._keep_in_fp32_modules or ())

    def empty(name: str, like: Tensor) -> Tensor:
        stays_wide = not wide.isdisjoint(name.split("."))
        return torch.empty(like.shape, dtype=torch.float32 if stays_wide else like.dtype)

    fill(model, empty)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and not wide.isdisjoint(name.split(".")):
            buffer.data = buffer.float()


@torch.no_grad()
def load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Fill every parameter, or raise UnsupportedError naming what is missing or left over."""
    targets = model.state_dict(keep_vars=True)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    filled: set[Tensor] = set()
    check = Check(type(model).__name__)
    for saved, tensor in weights:
        names = names_for(model, saved)
        if name := next((name for name in names if name in targets), None):
            filled.add(_copy(model, name, tensor, filled, check))
        elif buffers.keys().isdisjoint(names) and not is_ignored(model, names):
            check.unread(saved)
    # A buffer that the model computed needs no tensor, but one left at zero was to be learnt.
    check.missing = [
        name
        for name, target in targets.items()
        if target not in filled and target.numel() and not (name in buffers and target.any())
    ]
    check.finish()


def is_ignored(model: Any, names: list[str]) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *_draft_layers(model.config)]
    return any(re.search(pattern, name) for pattern in patterns for name in names)


def _draft_layers(config: Any) -> list[str]:
    """Patterns of the layers for multi-token prediction, which are stored after the model's own."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or 0
    return [rf"\blayers\.{text.num_hidden_layers + index}\." for index in range(count)]


def place_of(model: Any, name: str) -> tuple[Any, str]:
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def whole_shape(layer: Any, leaf: str) -> list[int]:
    return layer.whole_shape(leaf) if _is_split(layer) else list(getattr(layer, leaf).shape)


def own_part(layer: Any, leaf: str, whole: Tensor) -> Tensor:
    return layer.part_of(leaf, whole) if _is_split(layer) else whole


def _is_split(layer: Any) -> bool:
    return isinstance(layer, Linear) and layer.ranks > 1


def _copy(model: Any, name: str, tensor: Tensor, filled: set[Tensor], check: Check) -> Tensor:
    owner, leaf = place_of(model, name)
    target = getattr(owner, leaf)
    if not check.shape_fits(name, tensor.shape, whole_shape(owner, leaf)):
        return target
    tensor = own_part(owner, leaf, tensor)
    if target in filled:
        if same(target, tensor, target.dtype):
            return target
        logger.warning("%s differs from the tensor that the config ties it to. Using both.", name)
        target = torch.nn.Parameter(torch.empty_like(target), requires_grad=False)
        setattr(owner, leaf, target)
    return target.copy_(tensor)


def names_for(model: Any, saved: str) -> list[str]:
    """What the model may call a tensor: transformers renames, and saves base models bare."""
    renamed = saved
    for old, new in {**_OLD_NAMES, **model._checkpoint_conversion_mapping}.items():
        if re.search(old, saved):
            renamed = re.sub(old, new, saved)
            break
    return [saved, renamed, f"{model.base_model_prefix}.{renamed}"]
