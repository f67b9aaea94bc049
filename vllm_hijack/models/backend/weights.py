"""Stream a checkpoint's tensors into a Hugging Face model, one at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.log import logger
from vllm_hijack.models.backend.build import fill
from vllm_hijack.models.backend.sharding import Linear

_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
# Tables that older releases saved, and that every model now computes.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"\.position_ids$")


def allocate(model: Any) -> None:
    """Give an empty model uninitialised parameters, on the default device."""
    dtype = torch.get_default_dtype()
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        wide.update(model._keep_in_fp32_modules or ())

    def empty(name: str, like: torch.Tensor) -> torch.Tensor:
        stays_wide = not wide.isdisjoint(name.split("."))
        return torch.empty(like.shape, dtype=torch.float32 if stays_wide else like.dtype)

    fill(model, empty)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and not wide.isdisjoint(name.split(".")):
            buffer.data = buffer.float()


@torch.no_grad()
def load(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Fill every parameter, or raise UnsupportedError naming what is missing or left over."""
    targets = model.state_dict(keep_vars=True)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    ignored = [*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    filled: set[torch.Tensor] = set()
    unexpected = []
    for saved, tensor in weights:
        names = _spellings(model, saved)
        name = next((name for name in names if name in targets), None)
        if name is not None:
            filled.add(_copy(model, name, tensor, filled))
        elif not any(n in buffers or _matches(ignored, n) for n in names):
            unexpected.append(saved)

    # A buffer that the model computed needs no tensor, but one left at zero was to be learnt.
    missing = [
        name
        for name, target in targets.items()
        if target not in filled and target.numel() and not (name in buffers and target.any())
    ]
    faults = [f"lacks {_some(missing)}"] if missing else []
    if unexpected:
        faults.append(f"has {_some(unexpected)}, which the model does not expect")
    if faults:
        raise UnsupportedError(
            f"The checkpoint does not fit {type(model).__name__}: it {', and '.join(faults)}. "
            "Check that config.json belongs to these weights, and that no file is missing."
        )


def _copy(model: Any, name: str, tensor: torch.Tensor, filled: set[torch.Tensor]) -> torch.Tensor:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    target = getattr(owner, leaf)
    if isinstance(owner, Linear) and owner.ranks > 1:
        tensor = owner.part_of(leaf, tensor)
    if tensor.shape != target.shape:
        raise UnsupportedError(
            f"The checkpoint's {name} has the shape {list(tensor.shape)}, where the config makes "
            f"it {list(target.shape)}. Check that config.json belongs to these weights."
        )
    if target in filled:
        # By rows, so that no converted copy of a whole embedding is made.
        pairs = zip(*(torch.atleast_1d(t).split(1024) for t in (target, tensor)))
        if all(torch.equal(ours, theirs.to(ours)) for ours, theirs in pairs):
            return target
        logger.warning("%s differs from the tensor that the config ties it to. Using both.", name)
        target = torch.nn.Parameter(torch.empty_like(target), requires_grad=False)
        setattr(owner, leaf, target)
    target.copy_(tensor)
    return target


def _spellings(model: Any, saved: str) -> list[str]:
    """What the model may call a tensor: transformers renames, and saves base models bare."""
    renamed = saved
    for old, new in {**_OLD_NAMES, **model._checkpoint_conversion_mapping}.items():
        if re.search(old, saved):
            renamed = re.sub(old, new, saved)
            break
    return [saved, renamed, f"{model.base_model_prefix}.{renamed}"]


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more
