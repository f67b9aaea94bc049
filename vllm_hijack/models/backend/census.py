"""Watch one forward of a stand-in, to learn which of its modules may be replaced."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from vllm_hijack.models.backend.plan import Parts, pattern_of

_ROUTED = re.compile(r"(?<!shared_)experts")


def is_altered(module: nn.Module) -> bool:
    """Whether a model has hung something on the module, which would be lost with it."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return True
    return type(module) is nn.Linear and not module.state_dict().keys() <= {"weight", "bias"}


class Census(TorchDispatchMode):
    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()
        self._model, self._tokens = model, tokens
        #: The calls that are under way, outermost first: a module's name and its arguments.
        self.calls: list[tuple[str, Any, Any]] = []
        self._owners: dict[int, set[str]] = defaultdict(set)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._owners[id(parameter)].add(name.rpartition(".")[0])
        self._called: set[str] = set()
        self._read: set[str] = set()
        self._altered = [name for name, own in model.named_modules() if is_altered(own)]
        self._given_other_rows: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for name, module in self._model.named_modules():
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls.append((name, args, kwargs))
        self._called.add(name)
        if type(module) is nn.Linear and not (args and args[0].shape[:-1].numel() == self._tokens):
            self._given_other_rows.add(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.calls.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in args:
            for own in given if isinstance(given, (list, tuple)) else (given,):
                owners = self._owners.get(id(own), ()) if isinstance(own, Tensor) else ()
                if owners and self.calls[-1][0] not in owners:
                    self._read.update(owners)
        return op(*args, **kwargs or {})

    def parts(self) -> Parts:
        modules = dict(self._model.named_modules())
        kept = {pattern_of(name) for name in (*self._read, *self._altered, *self._tied(modules))}
        linears = {name for name in self._called if type(modules[name]) is nn.Linear}
        unfit = {pattern_of(n) for n in linears if n in self._given_other_rows or _ROUTED.search(n)}
        reached = [f"{name}." for name in self._called | self._read]
        unused = (
            name
            for name, module in modules.items()
            if name and isinstance(module, PreTrainedModel)
            if not any(own.startswith(f"{name}.") for own in reached)
        )
        adaptable = set(map(pattern_of, linears)) - kept - unfit
        return Parts(frozenset(kept), frozenset(adaptable), frozenset(map(pattern_of, unused)))

    def _tied(self, modules: dict[str, nn.Module]) -> Iterator[str]:
        """Modules that share a parameter, but for the embedding and the head."""
        ends = {self._model.get_input_embeddings(), self._model.get_output_embeddings()}
        for owners in self._owners.values():
            if len(owners) > 1 and {modules.get(name) for name in owners} != ends:
                yield from owners
