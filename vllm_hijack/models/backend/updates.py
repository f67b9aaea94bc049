"""Updates for a model on the backend, whose tensors have transformers' own names and shapes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vllm_hijack.checkpoint.tensors import changes_nothing
from vllm_hijack.models.updates import Misfit
from vllm_hijack.models.weights import Weights
from vllm_hijack.runtime.quantised import matrices_of


class OnBackend:
    def __init__(self, model: Any) -> None:
        self._loader = model.loader

    def names_for(self, name: str, tensor: Tensor) -> tuple[str, ...]:
        loader, names = self._loader, self._loader.names
        own = name if name in names.whole else names.own_name(name)[0]
        if loader.is_absent(own) or loader.is_computed(own):
            return ()
        if own not in names.whole:
            if changes_nothing(name, tensor) or names.is_ignored(name, own):
                return ()
            raise Misfit.of_name()
        if tensor.shape != (wanted := names.whole[own].shape):
            raise Misfit.of_shape(tensor.shape, wanted)
        target = loader.target_of(next(names.unstacked(own, names.whole[own]))[0])
        if (
            target is None
            or matrices_of(target)
            or (target.element_size() == 1 and tensor.element_size() > 1)
        ):
            raise Misfit("is quantised in this engine. Start a new engine with the new weights")
        return (own,)

    def write(self, tensors: Weights) -> None:
        for whole in tensors:
            for name, tensor in self._loader.names.unstacked(*whole):
                self._loader.write(name, tensor)
