"""Updates for a model on the backend, whose parameters have transformers' own names and shapes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor

from vllm_hijack.checkpoint.tensors import changes_nothing
from vllm_hijack.models.backend import weights
from vllm_hijack.models.updates import Misfit
from vllm_hijack.models.weights import Weights


class OnBackend:
    def __init__(self, model: Any) -> None:
        self._model = model.model

    def names_for(self, name: str, tensor: Tensor) -> tuple[str, ...]:
        names = weights.names_for(self._model, name)
        for own in names:
            with suppress(AttributeError):
                layer, leaf = weights.place_of(self._model, own)
                if leaf in layer._non_persistent_buffers_set:
                    return ()
                if isinstance(getattr(layer, leaf), Tensor):
                    if list(tensor.shape) != (wanted := weights.whole_shape(layer, leaf)):
                        raise Misfit.of_shape(tensor.shape, wanted)
                    return (own,)
        if changes_nothing(name, tensor) or weights.is_ignored(self._model, names):
            return ()
        raise Misfit.of_name()

    def write(self, tensors: Weights) -> None:
        for name, tensor in tensors:
            layer, leaf = weights.place_of(self._model, name)
            getattr(layer, leaf).copy_(weights.own_part(layer, leaf, tensor))
