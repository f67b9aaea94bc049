"""Refuse on arrival a request that would fail inside a step, and take the engine with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_hijack import families, layer
from vllm_hijack.compat import registry, requests
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.core.facts import facts_of
from vllm_hijack.serving.pooling import params as pooling

# Past these, the sampler's tensors overflow, in float16 if not in float32.
_RANGES = {
    "temperature": (0, 1e4),
    "repetition_penalty": (1e-3, 2),
    "length_penalty": (-50, 50),
    "seed": (-(2**63), 2**64 - 1),
    # vLLM checks these as SamplingParams is made, but not when they are set later, nor for NaN.
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_tokens": (0, math.inf),
}
_MOST_SAMPLES = 16384
_WHOLE_NUMBERS = ("seed", "logprobs", "prompt_logprobs", "min_tokens")


@dataclass(frozen=True)
class Limits:
    """What an engine can take."""

    vocabulary: int
    #: Ids past the vocabulary that stand for an image or the like.
    placeholders: frozenset[int]
    lora_vocabulary: int
    max_num_seqs: int
    max_logprobs: int
    speculating: bool
    #: With chunked prefill, the most tokens in one step.
    chunk: int | None = None
    #: Rows of the embedding past the vocabulary. None if the class alone knows what ids it takes.
    input_only: int | None = 0
    #: The model keeps a state for each sequence, and can tell a fork's parent only at the prompt.
    recurrent: bool = False

    @classmethod
    def of(cls, config: Any) -> Limits:
        model, scheduler = config.model_config, config.scheduler_config
        settings = vars(model.hf_config) if model.is_multimodal_model else {}
        named = (v for k, v in settings.items() if k.endswith(("_token_index", "_token_id")))
        return cls(
            vocabulary=model.get_vocab_size(),
            placeholders=frozenset(value for value in named if isinstance(value, int)),
            lora_vocabulary=config.lora_config.lora_extra_vocab_size if config.lora_config else 0,
            max_num_seqs=scheduler.max_num_seqs,
            max_logprobs=model.max_logprobs,
            speculating=bool(config.speculative_config),
            chunk=scheduler.max_num_batched_tokens if scheduler.chunked_prefill_enabled else None,
            input_only=_input_only(model),
            recurrent=bool(facts_of(model).states),
        )


def _input_only(model: Any) -> int | None:
    if facts_of(model).vision:
        return 0
    if model.is_multimodal_model and not registry.module_of(model):  # a plugin's, with its own ids
        return None
    rows = families.by_type(model.hf_config.model_type).embedding_rows
    return rows(model.hf_config) - model.get_vocab_size() if rows else 0


def check(model_config: Any, token_ids: list[Any], params: Any, lora_request: Any) -> None:
    """Raise UnsupportedError if the model's engine can't run this request."""
    facts = facts_of(model_config)
    if (limits := facts.limits) is None:  # an engine put together by hand, with no EngineConfig
        return
    samples = hasattr(params, "temperature")
    if samples:
        pooling.check_task(model_config, "generate")
    else:
        pooling.check(model_config, token_ids, params)
    check_prompt(model_config, token_ids, params, limits.lora_vocabulary if lora_request else 0)
    if samples:
        for problem in _sampling_problems(params, limits, facts.on_sdk):
            raise UnsupportedError(problem)
    if lora_request and facts.vision:
        from vllm_hijack.serving.media.arrival import check_adapter

        check_adapter(facts.vision, token_ids, lora_request)
    if lora_request and limits.speculating:
        raise UnsupportedError(
            "vLLM's speculation would score this request without its LoRA adapter. Start the "
            "engine without speculative_model."
        )


def check_prompt(model_config: Any, token_ids: Iterable[Any], params: Any, added: int) -> None:
    """The ids must be in the vocabulary, or among the `added` ones that an adapter brings."""
    if limits := facts_of(model_config).limits:
        if limits.input_only is not None:
            size = limits.vocabulary + added + limits.input_only
            check_ids("The prompt", token_ids, size, limits.placeholders)
        if getattr(params, "min_tokens", 0):  # otherwise they are only compared
            check_ids("stop_token_ids", params.stop_token_ids, limits.vocabulary + added)


def check_room(model_config: Any, prompt_length: int, params: Any, lora_request: Any) -> None:
    """Until `min_tokens` is reached, vLLM doesn't stop a sequence at the end of the context."""
    most = getattr(lora_request, "long_lora_max_len", None) or model_config.max_model_len
    room = max(most + 1 - prompt_length, 0)  # the last token is never fed to the model
    if (least := getattr(params, "min_tokens", 0)) > room:
        raise UnsupportedError(
            f"min_tokens is {least}, but a prompt of {prompt_length} tokens leaves room for {room} "
            f"within max_model_len={most}. Ask for fewer, or shorten the prompt."
        )


def check_ids(what: str, ids: Iterable[Any], size: int, also: frozenset[int] = frozenset()) -> None:
    for token in ids:
        if not (_is_whole(token) and (0 <= token < size or token in also)):
            raise UnsupportedError(
                f"{what} holds the token id {shorten(token)}. Ids run from 0 to {size - 1}."
            )


def _sampling_problems(params: Any, limits: Limits, slots: bool) -> Iterator[str]:
    """`slots` is for an SDK that keeps a slot of cache and gives a row of logits a sequence."""
    for name in _WHOLE_NUMBERS:
        if (value := getattr(params, name, None)) is not None and not _is_whole(value):
            yield f"{name} must be a whole number, not {shorten(value)}."
    for name, (least, most) in _RANGES.items():
        if (value := getattr(params, name, None)) is not None and not least <= value <= most:
            yield f"{name} must be from {least:g} to {most:g}, not {shorten(value)}."
    if hasattr(params, "beam_width"):  # from 0.6.3, a loop over requests for one token each
        if not 1 <= params.beam_width <= limits.max_logprobs // 2:
            yield f"Beam search needs n from 1 to {limits.max_logprobs // 2}, half of max_logprobs."
        return
    if max(params.logprobs or 0, params.prompt_logprobs or 0) > limits.max_logprobs:
        yield f"Cannot request more than {limits.max_logprobs} logprobs (max_logprobs)."
    if slots and params.prompt_logprobs is not None:
        yield "This device gives the last token's logits only. Leave out prompt_logprobs and echo."
    count = requests.sequences_of(params)
    if count > max(_MOST_SAMPLES, limits.max_num_seqs):
        yield f"n or best_of is {count}, and the most is {_MOST_SAMPLES}. Ask for fewer."
    if count == 1 or not requests.forks_sequences():
        return
    if count > limits.max_num_seqs:
        yield (
            f"n or best_of is {count}, but the engine runs at most max_num_seqs="
            f"{limits.max_num_seqs} sequences at once. Ask for fewer."
        )
    several, profile = "n or best_of above 1, as in beam search,", layer.active_profile()
    if limits.speculating:
        yield f"{several} can't be speculated on. Send separate requests."
    if limits.recurrent and getattr(params, "use_beam_search", False):
        yield "A model with recurrent layers can't take use_beam_search. Use n, or LLM.beam_search."
    if slots:
        yield (
            f"{several} needs a copy of the cache, which this device can't make. Send separate "
            "requests."
        )
    if not profile.supports(Capability.SWAP):
        yield f"{several} needs swap, which profile {profile.name} lacks. Send separate requests."


def _is_whole(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True
