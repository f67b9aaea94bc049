"""A running model's parameters, under the names that its class gave them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from vllm_hijack.models.shapes import loader_key

#: A parameter's name, its layer, and its name within that layer.
Place = tuple[str, Any, str]


class Parameters:
    """A class's `load_weights` lists them all at each call, which takes longer than most copies.

    It also can't find those of a layer that LoRA has wrapped. So the list is kept here.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._children: list[Any] = []
        self._seen: list[Any] | None = None
        self._places: list[Place] = []
        #: For each module that has a `load_weights`, its places with and without the tied ones.
        #: These have the layer's dict of parameters in place of the layer, which is quicker.
        self._lists: dict[nn.Module, dict[bool, list[Place]]] = {}

    def places(self) -> list[Place]:
        self._refresh()
        return self._places

    @contextmanager
    def listed(self) -> Iterator[None]:
        """For the while, have `named_parameters` answer from the list."""
        self._refresh()
        fresh = [module for module in self._lists if "named_parameters" not in vars(module)]
        for module in fresh:
            vars(module)["named_parameters"] = partial(self._named, module)
        try:
            yield
        finally:
            for module in fresh:
                del vars(module)["named_parameters"]

    @contextmanager
    def loaded_by(self, loader: Any) -> Iterator[dict[int, tuple[Any, str, Any]]]:
        """For the while, give every parameter this loader.

        Yields each one's layer, name there and own loader, by its `id`.
        """
        known, before = {}, []
        for _, layer, leaf in self.places():
            parameter = layer._parameters.get(leaf)
            if parameter is not None:
                own, key = vars(parameter), loader_key(parameter)
                known[id(parameter)] = layer, leaf, own.get(key)
                before.append((own, key, own.get(key)))
                own[key] = loader
        try:
            yield known
        finally:
            for own, key, value in before:
                own.update({key: value}) if value else own.pop(key)

    def _named(
        self, module: Any, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Any:
        if prefix or not recurse:
            return type(module).named_parameters(module, prefix, recurse, remove_duplicate)
        places = self._lists[module][remove_duplicate]
        return iter([(name, held[leaf]) for name, held, leaf in places if leaf in held])

    def _refresh(self) -> None:
        if self._children == self._seen:
            return
        modules = list(self._model.modules())
        self._children = [module._modules for module in modules if module._modules]
        self._seen = [own.copy() for own in self._children]
        self._places = _places(self._model, once=True)
        self._lists = {
            module: {
                once: [(name, own._parameters, leaf) for name, own, leaf in _places(module, once)]
                for once in (True, False)
            }
            for module in modules
            if hasattr(module, "load_weights")
        }


def _places(module: nn.Module, once: bool) -> list[Place]:
    places = []
    for name, _ in type(module).named_parameters(module, remove_duplicate=once):
        path, _, leaf = name.rpartition(".")
        places.append((name.replace(".base_layer.", "."), module.get_submodule(path), leaf))
    return places
