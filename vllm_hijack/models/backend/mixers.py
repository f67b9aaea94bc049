"""Run a hybrid's recurrent modules on packed tokens, each sequence with a state of its own.

transformers 5 keeps such states in the layers of its one cache class. A mixer is called once for
each prompt and once for all decodes, with a cache that holds just those sequences' states.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import DynamicCache

from vllm_hijack.checkpoint import setting
from vllm_hijack.models.backend.census import Census
from vllm_hijack.models.backend.plan import Mixer
from vllm_hijack.runtime.states import Slots, Step

#: The step that is being run.
STEP: ContextVar[Step] = ContextVar("step")
#: Within a mixer, the rows of the step that it was given, and how many the step has.
ROWS: ContextVar[tuple[slice, int] | None] = ContextVar("rows", default=None)

_KINDS = ("conv_states", "recurrent_states")
_USES = ("get_conv_state", "update_conv_state", "get_recurrent_state", "update_recurrent_state")


class Finder:
    """Makes the cache for a model's first forward, and sees which modules keep a state in it."""

    def __init__(self, model: Any, census: Census) -> None:
        self._census, self._found = census, dict[str, Mixer]()
        self.cache: Any = None
        if hasattr(DynamicCache, _USES[0]):
            cache: Any = DynamicCache(config=model.config)
            if any(hasattr(layer, _KINDS[0]) for layer in cache.layers):
                self.cache = cache
                for name in _USES:
                    setattr(cache, name, partial(self._note, getattr(cache, name), name))

    def _note(self, method: Any, use: str, *args: Any, **kwargs: Any) -> Any:
        layer = kwargs["layer_idx"] if "layer_idx" in kwargs else args[use.startswith("update")]
        name, given, named = self._census.calls[-1]
        place = next(key for key, own in (*enumerate(given), *named.items()) if own is self.cache)
        earlier = self._found[name].layers if name in self._found else ()
        self._found[name] = Mixer(name, place, tuple({*earlier, layer}))
        return method(*args, **kwargs)

    def mixers(self) -> tuple[Mixer, ...]:
        """A module within a mixer is part of it."""
        outer: dict[str, Mixer] = {}
        for name, own in sorted(self._found.items()):
            home = next((outer[key] for key in outer if name.startswith(f"{key}.")), own)
            outer[home.name] = home._replace(layers=tuple({*home.layers, *own.layers}))
        return tuple(outer.values())


def install(model: Any, mixers: Sequence[Mixer], slots: Slots) -> list[BySequence]:
    blank = DynamicCache(config=model.config) if mixers else None
    made = []
    for mixer in mixers:
        module = model.get_submodule(mixer.name)
        made.append(BySequence(module.forward, mixer, blank, slots))
        module.forward = made[-1]
    return made


class BySequence:
    """Stands in for a mixer's forward."""

    def __init__(self, forward: Any, mixer: Mixer, blank: Any, slots: Slots) -> None:
        self._forward, self.mixer, self._blank, self._slots = forward, mixer, blank, slots
        #: A cache that has seen a prompt, without its states. The first prompt shows their shapes.
        self._used: Any = None
        self._pools: list[tuple[int, str, int, Tensor]] = []

    @property
    def state_bytes(self) -> int:
        return sum(pool[0].nbytes for *_, pool in self._pools)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step = STEP.get()
        tokens = step.decode_rows.start + len(step.decodes)
        run = partial(self._run, args, kwargs, tokens)
        results = []
        for prompt in step.prompts:
            slot, pieces = slice(prompt.slot, prompt.slot + 1), [prompt.rows]
            if not (prompt.is_first or self.mixer.resumes):
                pieces = [slice(n, n + 1) for n in range(prompt.rows.start, prompt.rows.stop)]
            results += [run(rows, slot, (1, -1), prompt.is_first) for rows in pieces]
        if len(step.decodes):
            if self._used is None:  # graphs are captured, and no prompt has measured the memory
                run(slice(1), slice(self._slots.spare, None), (1, -1), True)
            results.append(run(step.decode_rows, step.decodes, (-1, 1), False))
        return tree_map(_joined, *results)

    def _run(
        self, args: Any, kwargs: Any, tokens: int, rows: slice, slots: Any, form: Any, first: bool
    ) -> Any:
        def own_rows(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x.shape == (1, 1, tokens, tokens):  # attention's mask, where it expects padding's
                return None
            return x[0, rows].unflatten(0, form) if x.shape[:2] == (1, tokens) else x

        args, kwargs = tree_map(own_rows, (list(args), kwargs))
        cache, place = self._cache(slots, first), self.mixer.argument
        (kwargs if isinstance(place, str) else args)[place] = cache
        with setting(ROWS, (rows, tokens)):
            result = self._forward(*args, **kwargs)
        self._keep(cache, slots)
        return result

    def _cache(self, slots: Any, first: bool) -> Any:
        cache = copy.copy(self._blank if first else self._used)
        cache.layers = list(cache.layers)
        for index in self.mixer.layers:
            layer = cache.layers[index] = copy.copy(cache.layers[index])
            vars(layer).update({k: dict(v) for k, v in vars(layer).items() if type(v) is dict})
        for index, kind, number, pool in () if first else self._pools:
            getattr(cache.layers[index], kind)[number] = pool[slots]
        return cache

    def _keep(self, cache: Any, slots: Any) -> None:
        is_first_ever = self._used is None
        if is_first_ever:
            self._used, self._pools = cache, list(self._pools_for(cache))
        for index, kind, number, pool in self._pools:
            states = getattr(cache.layers[index], kind)
            pool[slots], states[number] = states[number], None

    def _pools_for(self, cache: Any) -> Iterator[tuple[int, str, int, Tensor]]:
        for index in self.mixer.layers:
            for kind in _KINDS:
                for number, own in getattr(cache.layers[index], kind).items():
                    if own is not None:
                        pool = self._slots.pool(own.shape[1:], own.dtype, own.device)
                        yield index, kind, number, pool


def _joined(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat([part.flatten(0, 1) for part in parts])[None]
