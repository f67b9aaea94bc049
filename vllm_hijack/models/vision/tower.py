"""Turn an image into its rows, once, and put a step's share of them before the language model."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hijack.models.vision import door
from vllm_hijack.models.vision.plan import MOST_TOKENS, Item, Media, Sights, Vision
from vllm_hijack.models.vision.processor import Processor
from vllm_hijack.ops.widened import widening


class Tower:
    def __init__(self, model: Any, vision: Vision, processor: Processor, stage: int = 0) -> None:
        self._model, self._vision, self._processor, self._stage = model, vision, processor, stage
        self._door = model.get_submodule(vision.door)
        #: By digest, for a prompt's later chunks and a chat's later turns. The newest is last.
        self._kept: OrderedDict[int, Tensor] = OrderedDict()

    def forget(self) -> None:
        """The weights have changed."""
        self._kept.clear()

    def showing(self, sights: Sights, positions: Tensor) -> Any:
        """Enter this around the forward of the step's tokens."""
        places, rows, axes = [], [], None
        for span in sights.spans:
            if (own := span.seen.axes) is not None:
                axes = positions.repeat(len(own), 1) if axes is None else axes
                axes[:, span.row : span.row + own.shape[1]] = torch.from_numpy(own)
            for item in span.seen.items if self._vision.has_tower(self._stage) else ():
                inside = slice(*np.searchsorted(item.places, (span.start, span.stop)))
                places.append(item.places[inside] + (span.row - span.start))
                rows.append(self._rows_of(item)[:, inside])
        if not rows:
            return door.showing(self._door, door.Shown(None, None, axes))
        joined = torch.cat(rows, 1)
        joined[1 : 1 + self._vision.first_layer(self._stage)] = 0  # an earlier stage added these
        where = torch.from_numpy(np.concatenate(places)).to(positions.device)
        return door.showing(self._door, door.Shown(where, joined, axes))

    def _rows_of(self, item: Item) -> Tensor:
        if (rows := self._kept.pop(item.digest, None)) is None:
            while self._kept and self._held() + len(item.places) > MOST_TOKENS:
                self._kept.popitem(last=False)
            rows = self.look(item.media)
        if rows.shape[1] != len(item.places):
            raise RuntimeError(
                f"The processor gave {len(item.places)} tokens to an {item.media.modality} that "
                f"has {rows.shape[1]} rows. Don't change an image while its request runs."
            )
        self._kept[item.digest] = rows
        return rows

    def _held(self) -> int:
        return sum(rows.shape[1] for rows in self._kept.values())

    def look(self, media: Media) -> Tensor:
        """`[1 + depth, tokens, hidden_size]`, from a prompt that holds nothing else."""
        marker = self._vision.markers[media.modality]
        like = self._model.get_input_embeddings().weight
        inputs = on_device(self._processor.run(marker.text, [media]), like)
        ids = inputs["input_ids"]
        # Given these, the model works out neither positions nor a mask.
        inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None]
        inputs["attention_mask"] = like.new_zeros(()).expand(1, 1, ids.shape[1], ids.shape[1])
        with widening(like.dtype, like.device):
            given = door.arguments_at(self._door, lambda: self._model(**inputs, use_cache=False))
        first = given["inputs_embeds"][ids == marker.placeholder]
        return torch.stack([first, *(own.to(first.dtype) for own in given.get(door.DEEP) or ())])


def on_device(inputs: dict[str, Any], like: Tensor) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_pixels = value.is_floating_point() and value.dim() > 1
        return value.to(like.device, like.dtype if is_pixels else None)

    return {name: moved(value) for name, value in inputs.items()}
