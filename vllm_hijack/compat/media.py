"""A prompt's images and the like, read the same way on every release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_hijack.core.source import Sources


def decoder_ids(inputs: Mapping[str, Any]) -> list[int]:
    return inputs.get("decoder", inputs)["prompt_token_ids"] or []


def data_of(inputs: Mapping[str, Any]) -> Any:
    """By modality, what came with a prompt. An encoder-decoder model keeps it with the encoder."""
    own = inputs.get("encoder", inputs)
    return own.get("multi_modal_data") or own.get("encoder_multi_modal_data") or {}


def with_data(inputs: Mapping[str, Any], data: Any) -> dict[str, Any]:
    if "encoder" in inputs:
        return {**inputs, "encoder": with_data(inputs["encoder"], data)}
    key = "multi_modal_data" if inputs.get("multi_modal_data") else "encoder_multi_modal_data"
    return {**inputs, key: data}


def inputs_of(sequence: Any) -> Mapping[str, Any]:
    """The processed prompt that a sequence was made from. From 0.6.4 it is wrapped."""
    return getattr(sequence.inputs, "inputs", sequence.inputs)


def calls_processors() -> bool:
    """Whether vLLM's classes run transformers' processors on a prompt, as they do from 0.6.5."""
    return Sources().has("vllm.multimodal.processing.BaseMultiModalProcessor")


def is_expanded(inputs: Mapping[str, Any]) -> bool:
    """Whether a preprocessed prompt already has all of its images' tokens."""
    return inputs.get("encoder", inputs).get("type") == "multimodal"


def _fields(place: Any) -> dict[str, Any]:
    """Of a placeholder's range, which is a dict before 0.8."""
    return place if isinstance(place, dict) else vars(place)


def outside_placeholders(inputs: Mapping[str, Any], modality: str) -> list[int]:
    """The ids of an expanded prompt that no item of this modality fills, if there is any item."""
    ids = list(inputs.get("prompt_token_ids") or ())
    places = inputs.get("mm_placeholders", {}).get(modality)
    for place in reversed(places or ()):
        own = _fields(place)
        del ids[own["offset"] : own["offset"] + own["length"]]
    return ids if places else []


def without_first_token(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An expanded prompt, less a token that is no placeholder."""

    def moved(place: Any) -> Any:
        return type(place)(**{**_fields(place), "offset": _fields(place)["offset"] - 1})

    places = {name: list(map(moved, own)) for name, own in inputs["mm_placeholders"].items()}
    return {**inputs, "prompt_token_ids": inputs["prompt_token_ids"][1:], "mm_placeholders": places}


def to_tensors(model_config: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a worker will make of the prompt's data."""
    from vllm.multimodal import MULTIMODAL_REGISTRY as registry

    if model_config not in registry._limits_by_model:  # no worker runs in this process
        registry.init_mm_limits_per_prompt(model_config)
    settings = inputs.get("encoder", inputs).get("mm_processor_kwargs")  # from 0.6.3
    return registry.map_input(model_config, data_of(inputs), *([settings] if settings else []))


def limit_of(model_config: Any, modality: str) -> int:
    """How many a prompt may have. From 0.8 the default depends on the engine."""
    config = model_config.multimodal_config
    ask = getattr(config, "get_limit_per_prompt", None)
    return ask(modality) if ask else config.limit_per_prompt.get(modality, 1)


def as_processed(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt with its data, in the one form that keeps that data from 0.8."""
    data = inputs.get("multi_modal_data") or {}
    return {**inputs, "type": "multimodal", "mm_kwargs": data, "mm_placeholders": {}}
