"""Give each image of a prompt its tokens and their positions, as the model's processor does."""

from __future__ import annotations

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.vision.plan import Item, Marker, Media, Seen, Vision
from vllm_hijack.models.vision.processor import Processor

_REMEMBERED = 256
_TYPES = "mm_token_type_ids"


class _Shape(NamedTuple):
    """What the processor makes of an image's size. The pixels' values don't change it."""

    ids: list[int]
    #: Those of its results that positions depend on.
    grids: dict[str, torch.Tensor]


class Reader:
    def __init__(self, vision: Vision, processor: Processor, model: Any) -> None:
        """`model` is transformers' own, and needs no weights."""
        self.vision, self.processor = vision, processor
        self._shapes: OrderedDict[str, _Shape] = OrderedDict()
        owners = [own for own in model.modules() if hasattr(type(own), "get_rope_index")]
        self._index = owners[-1].get_rope_index if owners else None
        self._asked = set(inspect.signature(self._index).parameters) if self._index else set()

    def read(
        self, prompt: list[int], shown: Mapping[str, Sequence[Media]]
    ) -> tuple[list[int], Seen]:
        """The prompt with a token for each row, and what goes there."""
        markers = self.vision.markers
        counts = {
            modality: [self._count(media) for media in shown.get(modality, ())]
            for modality in markers
        }
        ready = all(_is_expanded(prompt, markers[own], counts[own]) for own in markers)
        ids = prompt if ready else self._expanded(prompt, shown)
        items = []
        for modality, marker in markers.items():
            places = np.flatnonzero(np.array(ids) == marker.placeholder)
            if len(places) != sum(counts[modality]):
                word = self.processor.decode([marker.placeholder])
                raise UnsupportedError(
                    f"The prompt holds {word}, which only the processor may write. Put "
                    f"{marker.text} where each {modality} goes, and keep {word} out of the text."
                )
            parts = np.split(places, np.cumsum(counts[modality]))
            items += [Item(m, _digest(m), own) for m, own in zip(shown.get(modality, ()), parts)]
        items.sort(key=lambda item: item.places[0])
        blocks = [run for item in items for run in runs_of(item.places) if self.vision.blocks]
        return ids, Seen(tuple(items), self._axes(ids, items), tuple(blocks))

    def _count(self, media: Media) -> int:
        return self._shape(media).ids.count(self.vision.markers[media.modality].placeholder)

    def _shape(self, media: Media, framed: bool = True) -> _Shape:
        marker = self.vision.markers[media.modality]
        text = marker.text if framed else self.processor.decode([marker.token])
        key = text + _describe(media)
        if (shape := self._shapes.pop(key, None)) is None:
            made = self.processor.run(text, [media])
            named = made.keys() & self._asked - {"input_ids", "attention_mask", _TYPES}
            grids = {name: torch.as_tensor(made[name]) for name in named}
            shape = _Shape(made["input_ids"][0].tolist(), grids)
        self._shapes[key] = shape
        if len(self._shapes) > _REMEMBERED:
            self._shapes.popitem(last=False)
        return shape

    def _expanded(self, prompt: list[int], shown: Mapping[str, Sequence[Media]]) -> list[int]:
        changes = sorted(
            change
            for modality in self.vision.markers
            for change in self._changes(prompt, modality, shown.get(modality, ()))
        )
        ids, done = [], 0
        for start, stop, own in changes:
            ids += prompt[done:start] + own
            done = stop
        ids += prompt[done:]
        # The processor works on text, so its line breaks may join those around them. Ids that no
        # text gives, as a trainer's samples may be, must stay as they are.
        encode, decode = self.processor.encode, self.processor.decode
        return encode(decode(ids)) if encode(decode(prompt)) == prompt else ids

    def _changes(
        self, prompt: list[int], modality: str, shown: Sequence[Media]
    ) -> Iterator[tuple[int, int, list[int]]]:
        marker = self.vision.markers[modality]
        places = [place for place, token in enumerate(prompt) if token == marker.token]
        if len(places) != len(shown):
            raise UnsupportedError(
                f"The prompt holds {len(places)} of the {modality} placeholder, {marker.text}, but "
                f"the request has {len(shown)} {modality} inputs. Give one placeholder for each, "
                "and keep it out of the text."
            )
        for place, media in zip(places, shown):
            start = place - marker.framed.index(marker.token)
            stop = start + len(marker.framed)
            if tuple(prompt[start:stop]) == marker.framed:
                yield start, stop, self._shape(media).ids
            else:
                yield place, place + 1, self._shape(media, framed=False).ids

    def _axes(self, ids: list[int], items: Sequence[Item]) -> np.ndarray | None:
        if not self._index:
            return None
        tokens, grids = torch.tensor([ids]), [self._shape(item.media).grids for item in items]
        given = {
            name: torch.cat([own[name] for own in grids if name in own])
            for name in set().union(*grids)
        }
        if _TYPES in self._asked:
            given[_TYPES] = torch.tensor(self.processor.hf.create_mm_token_type_ids([ids]))
        axes = self._index(input_ids=tokens, attention_mask=torch.ones_like(tokens), **given)[0]
        return axes[:, 0].numpy()


def runs_of(places: np.ndarray) -> list[tuple[int, int]]:
    parts = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts]


def _is_expanded(prompt: list[int], marker: Marker, counts: list[int]) -> bool:
    """Whether the ids have been through the processor already."""
    if not counts:
        return marker.token not in prompt
    could_be_markers = marker.token == marker.placeholder and sum(counts) == len(counts)
    return prompt.count(marker.placeholder) == sum(counts) and not could_be_markers


def _describe(media: Media) -> str:
    size = getattr(media.pixels, "shape", None) or media.pixels.size
    return repr((media.modality, size, sorted(media.settings.items())))


def _digest(media: Media) -> int:
    digest = hashlib.sha256(_describe(media).encode())
    digest.update(media.pixels.tobytes())
    return int.from_bytes(digest.digest(), "big")
