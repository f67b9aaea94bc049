"""Refuse on arrival images, and other media, that a step could not put into their prompt."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from vllm_hijack import layer
from vllm_hijack.compat import configs, media
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.runtime import placeholders
from vllm_hijack.runtime.placeholders import Placeholders

#: The largest camera sensors in phones give 200 million.
MOST_PIXELS = 250_000_000
#: Processors scale the short side to a fixed length, so a thin image becomes a vast one.
MOST_ASPECT = 500
# These modules of vLLM's put the placeholders in themselves.
_PREPENDING = ("blip2", "fuyu", "paligemma")
# For these, a prompt may come with its placeholders already repeated, or with numbered tags.
_UNCOUNTED = ("phi3v", "pixtral")
# The others' prompts may mark an image by another token than the one that it then fills.
_ONE_FOR_EACH = ("llava", "llava_next", "llava_onevision", "qwen2_vl", "qwen2_5_vl")
#: Models whose processor has taken an ordinary photograph, and how many at once.
_PROVEN: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def process_input(original: Any, self: Any, model_config: Any, inputs: Any) -> Any:
    if not model_config.is_multimodal_model:
        return original(self, model_config, inputs)
    known, data = placeholders.of(model_config), as_mapping(media.data_of(inputs))
    check_data(model_config, data)
    if not data:  # a placeholder in it is text like any other
        return original(self, model_config, inputs)
    for problem in _placeholder_problems(known, inputs, data):
        raise UnsupportedError(problem)
    with naming(data):
        inputs = media.with_data(inputs, data := _upright(data))
        processed = original(self, model_config, inputs)
        tensors = _try_processor(model_config, processed, data)
    prompt = media.decoder_ids(processed)
    for problem in _expansion_problems(model_config, known, prompt, data, tensors):
        raise UnsupportedError(problem)
    return (
        _with_first_chunk(model_config, processed, data) if media.data_of(processed) else processed
    )


def process_at_once(original: Any, self: Any, prompt: Any, mm_data: Any, *a: Any, **k: Any) -> Any:
    """For the classes whose processor takes text and images together, and counts placeholders."""
    data = _checked(self.model_config, prompt, mm_data)
    with naming(data):
        processed = original(self, prompt, data, *a, **k)
    return _checked_after(self.model_config, prompt, processed, data)


async def process_at_once_async(
    original: Any, self: Any, prompt: Any, mm_data: Any, *a: Any, **k: Any
) -> Any:
    data = _checked(self.model_config, prompt, mm_data)
    with naming(data):
        processed = await original(self, prompt, data, *a, **k)
    return _checked_after(self.model_config, prompt, processed, data)


def _checked(model_config: Any, prompt: Any, given: Any) -> Mapping[str, Any]:
    if not model_config.is_multimodal_model:
        refuse_for_text(model_config, as_mapping(given))
    check_data(model_config, data := as_mapping(given))
    known = placeholders.of(model_config)
    counts = isinstance(prompt, list) and known.module in _ONE_FOR_EACH
    # More than enough may be those of a prompt that is processed already, and has them in runs.
    for modality, token in known.ids.items() if counts else ():
        found, items = prompt.count(token), _items(data.get(modality))
        runs = sum(own == token for own, _ in groupby(prompt))
        is_wrong = found < len(items) or 0 < len(items) < found == runs
        if is_wrong and _can_count(known, modality, items):
            raise UnsupportedError(_miscounted(modality, token, found, len(items)))
    with naming(data):
        return _upright(data)


def _checked_after(model_config: Any, prompt: Any, processed: Any, data: Mapping[str, Any]) -> Any:
    """vLLM leaves a spare placeholder in the prompt, and its class then fails in a step."""
    if not data and (stray := processed.get("mm_kwargs")):  # 0.6.6 takes a text's mask for an image
        processed = {**processed, "mm_kwargs": type(stray)({})}
    known, ids = placeholders.of(model_config), media.decoder_ids(processed)
    for modality, token in known.ids.items() if data else ():
        if spare := media.outside_placeholders(processed, modality).count(token):
            count = len(_items(data.get(modality)))
            found = prompt.count(token) if isinstance(prompt, list) else count + spare
            raise UnsupportedError(_miscounted(modality, token, found, count))
    if known.module in _ONE_FOR_EACH:
        for problem in _expansion_problems(model_config, known, ids, data, processed["mm_kwargs"]):
            raise UnsupportedError(problem)
    return _with_first_chunk(model_config, processed, data)


def _miscounted(modality: str, token: int, found: int, count: int) -> str:
    return (
        f"The prompt holds {found} of the {modality} placeholder (token id {token}), but the "
        f"request has {count} {modality} inputs. Give one placeholder for each, and keep it out of "
        "the text."
    )


def _upright(data: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (layer.on("serving.pictures") and _pictures(data)):
        return data
    from vllm_hijack.serving.media.pictures import all_upright

    return {**data, "image": all_upright(data["image"])}


def refuse_for_text(model_config: Any, modalities: Iterable[str]) -> None:
    if not model_config.is_multimodal_model:
        why = facts_of(model_config).why_blind
        raise UnsupportedError(
            f"{model_config.served_model_name} is served for text only, and this request has "
            f"{' and '.join(modalities)} input. Send text alone."
            + (f" It takes no images because {why}." if why else "")
        )


def _with_first_chunk(model_config: Any, processed: Any, data: Mapping[str, Any]) -> Any:
    # The V1 engine splits an image by itself.
    if not data or configs.asks_for_v1() or (known := placeholders.of(model_config)).takes_parts:
        return processed
    end, limits = known.end(media.decoder_ids(processed)), facts_of(model_config).limits
    if limits and limits.chunk and limits.chunk < end <= model_config.max_model_len:
        raise UnsupportedError(
            f"The prompt's first {end} tokens hold its {' and '.join(data)} input and can't be "
            f"split, but max_num_batched_tokens is {limits.chunk}. Raise that, or start the engine "
            "without enable_chunked_prefill."
        )
    return {**processed, placeholders.FIRST_CHUNK: end}


def as_mapping(data: Any) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise UnsupportedError(
            f'multi_modal_data must be a dict, as in {{"image": image}}, not {type(data).__name__}.'
        )
    return data


def check_data(model_config: Any, data: Mapping[str, Any]) -> None:
    for problem in _data_problems(model_config, data):
        raise UnsupportedError(problem)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _pictures(data: Mapping[str, Any]) -> list[Any]:
    from PIL.Image import Image

    return [item for item in _items(data.get("image")) if isinstance(item, Image)]


def _data_problems(model_config: Any, data: Mapping[str, Any]) -> Iterator[str]:
    for modality, value in data.items():
        most = media.limit_of(model_config, modality)
        if (count := len(_items(value))) > most:
            yield (
                f"The request has {count} {modality} inputs, and limit_mm_per_prompt allows "
                f"{most}. Send fewer, or start the engine with a higher limit."
            )
    for width, height in (picture.size for picture in _pictures(data)):
        short, long = sorted((width, height))
        if not 0 < width * height <= MOST_PIXELS or long > short * MOST_ASPECT:
            yield (
                f"An image is {width} by {height} pixels. It may have from 1 to {MOST_PIXELS:,} "
                f"pixels, and be at most {MOST_ASPECT} times as long as it is wide. Resize it."
            )


def _placeholder_problems(
    known: Placeholders, inputs: Mapping[str, Any], data: Mapping[str, Any]
) -> Iterator[str]:
    for modality, token in known.ids.items():
        found, items = list(media.decoder_ids(inputs)).count(token), _items(data.get(modality))
        holds = f"The prompt holds {found} of the {modality} placeholder (token id {token})"
        if items and known.module in _PREPENDING:
            # PaliGemma's processor takes one out of a prompt that came as text.
            if found > (known.module == "paligemma" and bool(inputs.get("prompt"))):
                yield f"{holds}, but this model adds its own. Leave it out."
        elif found != len(items) and (not items or _can_count(known, modality, items)):
            yield _miscounted(modality, token, found, len(items))


def _can_count(known: Placeholders, modality: str, items: list[Any]) -> bool:
    """An array or a dict may be a batch, and a list of frames is one video."""
    from PIL.Image import Image

    if modality == "video":
        return all(getattr(item, "ndim", 0) == 4 for item in items)
    return known.module not in _UNCOUNTED and all(isinstance(i, (Image, tuple)) for i in items)


@contextmanager
def naming(data: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:  # processors assert, and raise whatever their libraries do
        given = ", ".join(
            f"{modality} ({', '.join(map(_describe, _items(value)[:4]))})"
            for modality, value in data.items()
        )
        raise UnsupportedError(
            f"The model's processor can't take this prompt with its multi_modal_data, {given}: "
            f"{type(error).__name__}: {str(error)[:300]}"
        ) from error


def _describe(item: Any) -> str:
    if hasattr(item, "getpixel"):
        return f"{item.width} by {item.height} pixels in {item.mode}"
    return type(item).__name__


def _try_processor(model_config: Any, processed: Any, data: Mapping[str, Any]) -> Mapping[str, Any]:
    """The step will do this work again, so ordinary photographs are spared it after the first."""
    pictures = _pictures(data)
    for picture in pictures:
        picture.load()  # a file that was only opened may be cut short
    ordinary = (
        len(pictures) == sum(len(_items(value)) for value in data.values())
        and not processed.get("mm_processor_kwargs")
        and all(p.mode == "RGB" and max(64, max(p.size) / 10) <= min(p.size) for p in pictures)
    )
    proven = _PROVEN.setdefault(model_config, set())
    if (ordinary and len(pictures) in proven) or not media.data_of(processed):
        return {}
    tensors = media.to_tensors(model_config, processed)
    if ordinary and list(data) == ["image"]:
        proven.add(len(pictures))
    return tensors


def _expansion_problems(
    model_config: Any,
    known: Placeholders,
    prompt: list[int],
    data: Mapping[str, Any],
    tensors: Mapping[str, Any],
) -> Iterator[str]:
    for modality, token in known.ids.items():
        places, width = list(prompt).count(token), model_config.get_hidden_size()
        if _items(data.get(modality)) and not places:
            yield f"The request has {modality} input, but its prompt has no {modality} placeholder."
        shapes = [tuple(own.shape) for own in _items(tensors.get(f"{modality}_embeds"))]
        rows = sum(own.shape[:-1].numel() for own in _items(tensors.get(f"{modality}_embeds")))
        if shapes and (rows != places or any(shape[-1] != width for shape in shapes)):
            yield (
                f"The {modality} embeddings in multi_modal_data have the shapes {shapes}, but the "
                f"prompt has {places} placeholders for rows of width {width}."
            )
