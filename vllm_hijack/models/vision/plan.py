"""What is known of a model that sees, of a prompt that shows it something, and of a step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from vllm_hijack.models.backend.plan import Plan

#: The one key of a processed prompt's `multi_modal_data`. It holds a `Seen`.
SEEN = "seen"
#: The most tokens of one image or video, and of all whose rows a worker remembers.
MOST_TOKENS = 16384
#: A layer's sliding window either gives way within an image, or holds there too.
Reach = Literal["whole", "windowed"]


class Marker(NamedTuple):
    """How a prompt names one image, or one video."""

    #: The token that users write, and that with the tokens that belong around it.
    token: int
    framed: tuple[int, ...]
    text: str
    #: The token that the processor repeats, once for each row.
    placeholder: int


class Cost(NamedTuple):
    #: The most tokens that one image or video may have, and the bytes set aside for seeing.
    most_tokens: int
    nbytes: int


class Vision(NamedTuple):
    architecture: str
    #: How the language model runs.
    plan: Plan
    #: The arguments of `AutoProcessor.from_pretrained`.
    source: Mapping[str, Any]
    markers: Mapping[str, Marker]
    #: The names of the language model, and of the modules that only pixels reach.
    door: str
    towers: tuple[str, ...] = ()
    #: How many of the first layers get more rows added to their results, as in Qwen3-VL.
    depth: int = 0
    #: By their modules' names, the layers in which an image's tokens all see each other.
    blocks: Mapping[str, Reach] = {}
    cost: Cost = Cost(0, 0)
    #: The processor's chat template, which may differ from the tokenizer's.
    template: str | None = None
    #: For each setting of the processor that decides an image's size, its largest number.
    ceilings: Mapping[str, float] = {}

    def first_layer(self, stage: int) -> int:
        return self.plan.pipeline.stages[stage][0] if self.plan.pipeline else 0

    def has_tower(self, stage: int) -> bool:
        """A later pipeline stage gets the images within the hidden states."""
        return stage == 0 or self.first_layer(stage) < self.depth


class Media(NamedTuple):
    """An image or a video as it came. The processor's tensors would be many times as large."""

    modality: str
    pixels: Any
    settings: Mapping[str, Any]


class Item(NamedTuple):
    media: Media
    digest: int
    #: Where in the prompt its rows go.
    places: np.ndarray


class Seen(NamedTuple):
    """What a prompt shows, in the order of its tokens."""

    items: tuple[Item, ...]
    #: `[axes, tokens]`, if the model's rope has several axes.
    axes: np.ndarray | None = None
    #: Ranges of tokens that must be computed in one step, because they see each other.
    blocks: tuple[tuple[int, int], ...] = ()

    @property
    def shift(self) -> int:
        """From the index of a token after the prompt to its position."""
        return 0 if self.axes is None else int(self.axes.max()) + 1 - self.axes.shape[1]


class Span(NamedTuple):
    """A sequence's tokens from `start` to `stop`, which a step holds from `row` on."""

    row: int
    start: int
    stop: int
    #: Only what these tokens need of it.
    seen: Seen
    #: The sequence's blocks of the cache.
    table: list[int]


@dataclass
class Sights:
    spans: list[Span]

    def to(self, *args: Any, **kwargs: Any) -> Sights:
        """vLLM moves each of a step's multimodal arguments to the device."""
        return self
