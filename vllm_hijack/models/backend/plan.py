"""How one model is run. The driver decides, and the workers find it among the facts."""

from __future__ import annotations

import re
from typing import NamedTuple


class Layer(NamedTuple):
    """One call of the attention interface, as one tensor-parallel rank sees it."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    #: The name of the module that makes the call.
    owner: str = ""
    #: The first call that has these keys and values. Calls that share them share a cache.
    source: int = 0

    @property
    def cache_shape(self) -> tuple[int, int]:
        """The heads and the head size of a cache that is just large enough."""
        return self.kv_heads, max(self.key_size, self.value_size)


class Mixer(NamedTuple):
    """A module that carries a state from token to token, in transformers' cache."""

    name: str
    #: The keyword or the position by which it is given that cache.
    argument: str | int
    #: The cache's layers in which it keeps something.
    layers: tuple[int, ...]
    state_bytes: int = 0
    #: It can go on from a state with several tokens at once. Mamba's scan always starts at zero.
    resumes: bool = True


class Parts(NamedTuple):
    """What a forward does with the model's modules. Each is named as by `pattern_of`."""

    #: Other code reads their weights, so they must stay as they are.
    kept: frozenset[str] = frozenset()
    #: Linear layers that get each token once and in order, as vLLM's LoRA layers expect.
    adaptable: frozenset[str] = frozenset()
    #: Models within the model that text never reaches, such as a vision tower.
    unused: frozenset[str] = frozenset()


class Pipeline(NamedTuple):
    #: The name of the list of decoder layers, and each stage's range of it.
    stack: str
    stages: tuple[tuple[int, int], ...]
    #: The shape of one token's hidden state between two layers.
    between: tuple[int, ...]
    #: How many results a layer gives in a tuple, or 0 if it gives the hidden state alone.
    results: int

    def holds(self, stage: int, module: str) -> bool:
        found = re.match(rf"{re.escape(self.stack)}\.(\d+)", module)
        return not found or int(found[1]) in range(*self.stages[stage])


class Plan(NamedTuple):
    #: In the order of their calls. There are none if the model keeps its own cache.
    layers: tuple[Layer, ...] = ()
    mixers: tuple[Mixer, ...] = ()
    parts: Parts = Parts()
    #: The heads and the head size of every layer's cache, where the kernels need them alike.
    cache_shape: tuple[int, int] | None = None
    #: The logits are `logit_cap * tanh(logit_scale * head(hidden) / logit_cap)`.
    logit_scale: float = 1.0
    logit_cap: float | None = None
    #: Patterns of the linear layers to split between ranks, each with its style.
    splits: tuple[tuple[str, str], ...] = ()
    pipeline: Pipeline | None = None
    #: Why the model keeps its own cache, and which of `own_cache.WAYS` steps it.
    why_not_paged: str | None = None
    way: str | None = None
    #: Why the forward can't be captured in a CUDA graph.
    why_eager: str | None = None

    @property
    def paged(self) -> bool:
        return self.why_not_paged is None

    def in_stage(self, stage: int) -> Plan:
        """With only the layers and the mixers of one pipeline stage."""
        if not (pipeline := self.pipeline):
            return self
        return self._replace(
            layers=tuple(own for own in self.layers if pipeline.holds(stage, own.owner)),
            mixers=tuple(own for own in self.mixers if pipeline.holds(stage, own.name)),
        )

    @property
    def caches(self) -> dict[int, tuple[int, int]]:
        """By the layers' `source`, the heads and the head size of each paged cache."""
        return {own.source: self.cache_shape or own.cache_shape for own in self.layers}


def pattern_of(name: str) -> str:
    """A regular expression for a module's name, in any layer and for any expert."""
    return re.sub(r"(?<![A-Za-z0-9])\d+\b", r"\\d+", re.escape(name))
