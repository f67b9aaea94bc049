"""Take in a prompt's images and video, for a model that sees on the Transformers backend."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from vllm_hijack.core.errors import UnsupportedError, shorten, some
from vllm_hijack.core.facts import facts_of
from vllm_hijack.models import resolve
from vllm_hijack.models.backend.build import build_empty
from vllm_hijack.models.vision.plan import SEEN, Media, Seen, Vision
from vllm_hijack.models.vision.processor import Processor, numbers_in
from vllm_hijack.models.vision.prompt import Reader
from vllm_hijack.runtime import adapter_files
from vllm_hijack.serving import images
from vllm_hijack.serving.media.pictures import upright

SETTINGS = "mm_processor_kwargs"
#: What a client may set. Other settings could make the processor take any amount of memory.
_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
_SIZES = {
    **{key: key for key in ("size", "max_pixels", "max_patches")},
    **{"min_pixels": "max_pixels", "min_patches": "max_patches"},
}
_READERS: weakref.WeakKeyDictionary[Any, Reader] = weakref.WeakKeyDictionary()


def process(model_config: Any, vision: Vision, inputs: Any) -> Any:
    data = dict(images.as_mapping(inputs["multi_modal_data"]))
    # A chat's settings come among its data, since vLLM's server passes on nothing else.
    asked = model_config.mm_processor_kwargs, inputs.get(SETTINGS), data.pop(SETTINGS, None)
    data = {modality: own for modality, value in data.items() if (own := _items(modality, value))}
    if not data:
        return {**inputs, "multi_modal_data": None}
    check_modalities(vision, data)
    with images.naming(data):
        data = {kind: [_READ[kind](own) for own in items] for kind, items in data.items()}
        pictures = [pixels for pixels, _ in data.get("image", ())]
        images.check_data(model_config, {**data, "image": pictures})
        reader = _reader(model_config, vision)
        settings = reader.processor.settings(*asked)
        shown = {
            kind: [
                Media(kind, upright(pixels) if kind == "image" else pixels, settings[kind] | more)
                for pixels, more in items
            ]
            for kind, items in data.items()
        }
        ids, seen = reader.read(list(inputs["prompt_token_ids"]), shown)
    for problem in _size_problems(model_config, vision, seen):
        raise UnsupportedError(problem)
    return {**inputs, "prompt_token_ids": ids, "multi_modal_data": {SEEN: seen}}


def check_modalities(vision: Vision, modalities: Any) -> None:
    if unknown := [own for own in modalities if own not in vision.markers]:
        raise UnsupportedError(
            f"{vision.architecture} takes {' and '.join(vision.markers)} input, and not "
            f"{shorten(unknown[0])}. Leave that out."
        )


def check_clients_settings(vision: Vision, given: Any) -> None:
    """A client may ask for smaller images than the server's own settings give."""
    if not isinstance(given, dict):
        raise UnsupportedError(f"{SETTINGS} must be an object, not {shorten(given)}.")
    sizes = {key: vision.ceilings[own] for key, own in _SIZES.items() if own in vision.ceilings}
    for key, value in given.items():
        if key in sizes:
            parts = list(value.values()) if isinstance(value, dict) else [value]
            numbers = list(numbers_in(value))
            if not 0 < len(numbers) == len(parts) or not all(0 < n <= sizes[key] for n in numbers):
                raise UnsupportedError(
                    f"{SETTINGS}.{key} must hold numbers from 1 to {sizes[key]}, not "
                    f"{shorten(value)}. For more, start the server with --mm-processor-kwargs."
                )
        elif not (key in _SWITCHES and isinstance(value, bool)):
            raise UnsupportedError(
                f"A request's {SETTINGS} may hold {', '.join(sizes)} and true or false for "
                f"{', '.join(_SWITCHES)}, but not {shorten(key)}={shorten(value)}. Give it to the "
                "server, as --mm-processor-kwargs."
            )


def check_adapter(vision: Vision, token_ids: Any, lora_request: Any) -> None:
    """An adapter's modules for the tower are left out, which is right only for text."""
    if {own.placeholder for own in vision.markers.values()}.isdisjoint(token_ids):
        return
    towers = {name.rpartition(".")[2] for name in vision.towers}
    adapter = adapter_files.read(lora_request.lora_path)
    if modules := [name for name in adapter.factors if towers & set(name.split("."))]:
        raise adapter.refusal(
            f"changes the vision tower ({some(modules)}), and only the language model takes "
            "adapters. For images, merge it into the model with PEFT's merge_and_unload."
        )


def _reader(model_config: Any, vision: Vision) -> Reader:
    if model_config not in _READERS:
        hf_class = resolve.from_transformers(vision.architecture)
        model = build_empty(hf_class, model_config.hf_config, "eager")
        _READERS[model_config] = Reader(vision, Processor(vision.source), model)
    return _READERS[model_config]


def _items(modality: str, value: Any) -> list[Any]:
    if modality == "video" and isinstance(value, list) and value and _is_frame(value[0]):
        return [value]
    if isinstance(value, list) or getattr(value, "ndim", 0) == (5 if modality == "video" else 4):
        return list(value)
    return [] if value is None else [value]


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _image(value: Any) -> tuple[Image.Image, dict[str, Any]]:
    if isinstance(value, Image.Image):
        return value, {}
    if not (isinstance(value, (np.ndarray, torch.Tensor)) and "uint8" in str(value.dtype)):
        raise UnsupportedError(
            f"An image must be a PIL image or an array of uint8, not {shorten(value)}. Open a "
            "file with PIL.Image.open. Embeddings can't be given."
        )
    array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    channels_first = array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] > 4
    array = array.transpose(1, 2, 0) if channels_first else array
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array), {}


def _video(value: Any) -> tuple[np.ndarray, dict[str, Any]]:
    frames, more = value, {}
    if isinstance(value, tuple) and len(value) == 2 and not _is_frame(value[1]):
        frames, metadata = value
        if isinstance(metadata, Mapping):  # the frames are taken as they are
            metadata = {key: own for key, own in metadata.items() if key != "do_sample_frames"}
        more = {} if metadata is None else {"video_metadata": [metadata]}
    if isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.shape[3:] == (3,):
        return frames, more
    return np.stack([np.asarray(upright(_image(frame)[0])) for frame in frames]), more


_READ: dict[str, Any] = {"image": _image, "video": _video}


def _size_problems(model_config: Any, vision: Vision, seen: Seen) -> Iterator[str]:
    for item in seen.items:
        if len(item.places) > vision.cost.most_tokens:
            yield (
                f"One {item.media.modality} comes to {len(item.places)} tokens, and this engine "
                f"has room for {vision.cost.most_tokens}. Send a smaller one, or lower its size in "
                f"{SETTINGS}. The room follows max_model_len and the engine's own {SETTINGS}."
            )
    limits = facts_of(model_config).limits
    longest = max((stop - start for start, stop in seen.blocks), default=0)
    if limits and limits.chunk and longest > limits.chunk:
        yield (
            f"An image's {longest} tokens see each other and can't be split, but "
            f"max_num_batched_tokens is {limits.chunk}. Raise that, or start the engine without "
            "enable_chunked_prefill."
        )
