"""`model.load_weights` on a running model, as trainers call it.

Each tensor is checked before it is written, and is written in place. So CUDA graphs and fused
layers, which hold addresses, follow the update.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.models import resolve
from vllm_hijack.models.weights import Weights
from vllm_hijack.runtime import prefixes


class Receiver(Protocol):
    """How one kind of class takes updates."""

    def names_for(self, name: str, tensor: Tensor) -> tuple[str, ...]:
        """The names under which to write the tensor, or none if the model has no use for it.

        It writes nothing, and raises `Misfit` if the tensor is wrong.
        """

    def write(self, weights: Weights) -> Any: ...


class Misfit(Exception):
    """Says what is wrong with a tensor, as the rest of a sentence that begins with its name."""

    @classmethod
    def of_name(cls) -> Misfit:
        return cls("is not one of its tensors. Use the names of transformers' state_dict()")

    @classmethod
    def of_shape(cls, found: Any, wanted: Any = None) -> Misfit:
        why = "which doesn't fit" if wanted is None else f"and not {list(wanted)}"
        return cls(f"has the shape {list(found)}, {why}. Give every rank the whole tensor")


def accept(model: Any, model_config: Any, cache_config: Any, loading: bool) -> None:
    """Have the model take updates. If it is `loading`, its first call brings the checkpoint."""
    from vllm_hijack.models.backend.updates import OnBackend
    from vllm_hijack.models.updates.by_class import ByClass

    on_backend = resolve.choice_of(model_config).holds_hf_model
    receiver = OnBackend(model) if on_backend else ByClass(model, model_config)
    model.load_weights = _Updates(model, receiver, cache_config, loading)


class _Updates:
    def __init__(self, model: Any, receiver: Receiver, cache_config: Any, loading: bool) -> None:
        self._load = model.load_weights if loading else None
        self._reader, self._receiver = type(model).__name__, receiver
        self._cache_config = cache_config
        #: What was found to fit, so that only the first sync pays for the checks.
        self._known: dict[tuple[str, torch.Size], tuple[str, ...]] = {}

    def __call__(self, weights: Any) -> Any:
        if isinstance(weights, Mapping):
            weights = weights.items()
        elif isinstance(weights, tuple) and weights and isinstance(weights[0], str):
            weights = [weights]
        if self._load:
            load, self._load = self._load, None
            return load((name, _whole(tensor)) for name, tensor in weights)
        checked: Any = map(self._check, weights)
        if isinstance(weights, Collection):  # it is all in memory, so check all before any write
            checked = list(checked)
        try:
            with torch.no_grad():
                return self._receiver.write(_named(checked))
        finally:
            prefixes.outdate(self._cache_config)

    def _check(self, pair: Any) -> tuple[tuple[str, ...], Tensor]:
        name, tensor = pair if isinstance(pair, (tuple, list)) and len(pair) == 2 else (pair, None)
        try:
            if not (isinstance(name, str) and isinstance(tensor, Tensor)):
                raise Misfit("is not a name with a tensor. Pass a dict, or pairs of the two")
            if type(tensor).__name__ == "ShardedTensor" or tensor.is_meta:
                raise Misfit("doesn't hold its values. Gather it first")
            key = name, tensor.shape
            if names := self._known.get(key) or self._receiver.names_for(name, tensor):
                self._known[key] = names
        except Misfit as misfit:
            raise UnsupportedError(
                f"{self._reader} was not updated with {shorten(name, 200)}, which {misfit}."
            ) from misfit.__cause__
        return names, tensor


def _named(checked: Any) -> Weights:
    for names, tensor in checked:
        # Gathering takes every rank, even one that has no use for this tensor.
        tensor = _whole(tensor)
        for name in names:
            yield name, tensor


def _whole(tensor: Any) -> Tensor:
    """FSDP's state dict holds each rank's share of a tensor, as a DTensor."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
