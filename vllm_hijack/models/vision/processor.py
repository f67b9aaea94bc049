"""The checkpoint's own processor, and the settings that `mm_processor_kwargs` may give it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm_hijack.checkpoint import FOR_VLLM, setting
from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.models.vision.plan import Marker, Media

# These say in what form the result comes, which is not a user's to choose.
_FORM = {"self", "images", "videos", "args", "kwargs", "return_tensors", "data_format", "device"}
_AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class Processor:
    def __init__(self, source: Mapping[str, Any]) -> None:
        from transformers import AutoProcessor

        with setting(FOR_VLLM, True):
            self.hf = AutoProcessor.from_pretrained(**source, trust_remote_code=False)
        self.tokenizer = self.hf.tokenizer
        parts = {own: getattr(self.hf, f"{own}_processor", None) for own in ("image", "video")}
        self._parts = {modality: part for modality, part in parts.items() if part is not None}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def run(self, text: str, shown: Sequence[Media]) -> dict[str, Any]:
        """The model's arguments for one prompt. Those of a modality share their settings."""
        given: dict[str, Any] = {}
        for media in shown:
            given.setdefault(f"{media.modality}s", []).append(media.pixels)
            given[f"{media.modality}s_kwargs"] = dict(media.settings)
        if "images" in given:
            given["images"] = [given["images"]]
        return dict(self.hf(text=[text], **given, add_special_tokens=False, return_tensors="pt"))

    def markers(self, config: Any, modality: str) -> Iterator[Marker]:
        """The ways in which a prompt may be meant to name one. The probe finds which it is."""
        placeholder = getattr(config, f"{modality}_token_id", None)
        if placeholder is None or modality not in self._parts:
            return
        names = [f"{modality}_token", *["boi_token"] * (modality == "image")]
        words = filter(None, (getattr(self.hf, name, None) for name in names))
        ends = (
            [getattr(owner, f"{kind}_{end}_token_id", None) for end in ("start", "end")]
            for owner, kind in ((config, modality), (config, "vision"), (self.hf, modality))
        )
        frames = [own for own in ends if None not in own]
        for token in dict.fromkeys(self.tokenizer.convert_tokens_to_ids(list(map(str, words)))):
            for framed in (*((start, token, end) for start, end in frames), (token,)):
                text = "".join(self.tokenizer.convert_ids_to_tokens(list(framed)))
                yield Marker(token, framed, text, placeholder)

    def settings(self, *layers: Any) -> dict[str, dict[str, Any]]:
        """By modality, what these `mm_processor_kwargs` ask for. A later one overrules."""
        known = {modality: _keys_of(part) for modality, part in self._parts.items()}
        found: dict[str, dict[str, Any]] = {modality: {} for modality in known}
        for modalities, key, value in (own for given in layers for own in _flat(given, known)):
            takers = [own for own in modalities if key in known[own]]
            if not takers:
                choices = ", ".join(sorted(set().union(*map(known.__getitem__, modalities))))
                raise UnsupportedError(
                    f"mm_processor_kwargs has {shorten(key)}, which {type(self.hf).__name__} "
                    f"doesn't take. It takes {choices}."
                )
            for modality in takers:
                found[modality][key] = value
        for modality, own in found.items():
            _complete_areas(own, self._parts[modality])
        if "do_sample_frames" in known.get("video", ()):  # the caller has chosen the frames
            found["video"].setdefault("do_sample_frames", False)
        return found

    def ceilings(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """The largest number in each setting for images."""
        found = {**vars(self._parts["image"]), **settings}
        most = {key: max(own) for key, value in found.items() if (own := list(numbers_in(value)))}
        if "max_pixels" in _keys_of(self._parts["image"]):
            most.setdefault("max_pixels", most.get("size", 0))
        return most


def numbers_in(value: Any) -> Iterator[float]:
    if type(value) in (int, float):
        yield value
    elif isinstance(value, Mapping) or hasattr(value, "longest_edge"):
        parts = value if isinstance(value, Mapping) else vars(value)
        yield from (own for part in parts.values() for own in numbers_in(part))


def _keys_of(part: Any) -> set[str]:
    declared = getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())
    return {*declared, *inspect.signature(part.preprocess).parameters} - _FORM


def _flat(given: Any, modalities: Any) -> Iterator[tuple[Any, str, Any]]:
    if not isinstance(given or {}, Mapping):
        raise UnsupportedError(f"mm_processor_kwargs must be a dict, not {shorten(given)}.")
    for key, value in (given or {}).items():
        if (one := str(key).removesuffix("s_kwargs")) != key and one in modalities:
            yield from _flat(value, [one])
        else:
            yield modalities, key, value


def _complete_areas(settings: dict[str, Any], part: Any) -> None:
    """Some of Qwen's processors ignore `max_pixels` without `min_pixels`, and the reverse."""
    if not settings.keys() & _AREAS.keys():
        return
    usual = {key: getattr(part, key, None) or part.size[edge] for key, edge in _AREAS.items()}
    settings.setdefault("max_pixels", max(usual["max_pixels"], settings.get("min_pixels", 0)))
    settings.setdefault("min_pixels", min(usual["min_pixels"], settings["max_pixels"]))
