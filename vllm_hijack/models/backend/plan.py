"""How one model is run. The driver decides, and the workers find it among the facts."""

from __future__ import annotations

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


class Plan(NamedTuple):
    #: In the order of their calls. There are none if the model keeps its own cache.
    layers: tuple[Layer, ...] = ()
    #: The paged cache's, to which narrower keys and values are padded.
    head_size: int = 0
    #: The logits are `logit_cap * tanh(logit_scale * head(hidden) / logit_cap)`.
    logit_scale: float = 1.0
    logit_cap: float | None = None
    #: Patterns of the linear layers to split between ranks, each with its style.
    splits: tuple[tuple[str, str], ...] = ()
    #: Why the model keeps its own cache, and which of `own_cache.WAYS` steps it.
    why_not_paged: str | None = None
    way: str | None = None
    #: Why the forward can't be captured in a CUDA graph.
    why_eager: str | None = None

    @property
    def paged(self) -> bool:
        return bool(self.layers)
