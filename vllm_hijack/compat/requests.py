"""A request and a step, read the same way on every release."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from vllm_hijack.compat.dependencies import is_at
from vllm_hijack.core.source import Sources

_SERVED = re.compile(r"(?:(?:cmpl|embd)-\w+-(\d+)|chat(?:cmpl)?-.+?)(?:_parallel_sample_(\d+))?")

#: On a step's `SamplingMetadata`: by a group's place in the step, its prompt's log-probabilities.
PROMPT_SCORES = "prompt_scores"


def token_ids(prompt: Any) -> list[Any]:
    """The ids of a processed prompt, the encoder's too. Text that is not yet tokenized has none."""
    if not isinstance(prompt, Mapping):
        return [] if isinstance(prompt, str) else list(prompt)
    if "encoder" in prompt:
        return token_ids(prompt["decoder"]) + token_ids(prompt["encoder"])
    return [*prompt["prompt_token_ids"], *(prompt.get("encoder_prompt_token_ids") or ())]


def sequences_of(params: Any) -> int:
    """How many sequences a request samples. From 0.6.3, `best_of` may be None."""
    return max(params.n, params.best_of or 0)


def ranks_samples(params: Any) -> bool:
    """Whether only the best few may be returned. From 0.6.3, a copy forgets how many that is."""
    return (params.best_of or 0) > (1 if hasattr(params, "_real_n") else params.n)


def unfinished(group: Any) -> list[Any]:
    return [sequence for sequence in group.seqs if not sequence.is_finished()]


def place_in_request(request_id: str) -> int | None:
    """About how many sequences of the same HTTP request come first. None if there is no such."""
    if not (found := _SERVED.fullmatch(request_id)):
        return None
    prompt, sample = (int(number or 0) for number in found.groups())
    return (prompt + 1) * (sample + 1) - 1


def forks_sequences() -> bool:
    """Whether a request's sequences run together. From 0.6.4 each is a request of its own."""
    from vllm import sequence

    return not hasattr(sequence, "ParallelSampleSequenceGroup")


class GuideCall(NamedTuple):
    """A call of vLLM's builder of guides."""

    backend: str
    #: On 0.6.2 the whole request, or `LLM`'s options. Later, `GuidedDecodingParams`.
    options: Any
    tokenizer: Any
    #: From 0.8, vLLM's own reasoning parser, for which a guide waits.
    reasoner: str | None = None


@cache
def has_guidance() -> bool:
    """Whether vLLM has a backend on llguidance, as from 0.8. It pins an old one."""
    return Sources().has("vllm.model_executor.guided_decoding.guidance_decoding")


@cache
def xgrammar_follows_root() -> bool:
    """The one that 0.7.3 pins takes `"$ref": "#"` for any value."""
    return not is_at("xgrammar", "<0.1.18")


def guide_call(builder: Any, args: Any, kwargs: Any) -> GuideCall:
    given = inspect.signature(builder).bind(*args, **kwargs).arguments
    if options := given.get("guided_params"):
        return GuideCall(
            options.backend, options, given["tokenizer"], given.get("reasoning_backend")
        )
    return GuideCall(*given.values())


def guide_settings(builder: Any, engine: Any = None) -> dict[str, Any]:
    """What a builder takes from 0.6.5. Only the backends that came with it read the config."""
    known = {
        "model_config": engine and engine.model_config,
        "reasoning_backend": engine and getattr(engine.decoding_config, "reasoning_backend", None),
    }
    return {k: own for k, own in known.items() if k in inspect.signature(builder).parameters}


def guide_arguments(
    backend: str, kind: str, value: Any, whitespace: str | None = None, local: bool = False
) -> tuple[Any, ...]:
    """What vLLM's builder of guides takes before the tokenizer. `local` is for that of `LLM`."""
    from vllm import sampling_params
    from vllm.entrypoints.openai.protocol import CompletionRequest
    from vllm.model_executor.guided_decoding.guided_fields import GuidedDecodingRequest

    # The builders take an empty schema for none.
    options = {kind: "{}" if value == {} else value, "whitespace_pattern": whitespace}
    if hasattr(sampling_params, "GuidedDecodingParams"):
        return (sampling_params.GuidedDecodingParams(**options, backend=backend),)
    fields = {f"guided_{name}": own for name, own in options.items()}
    holder = GuidedDecodingRequest if local else partial(CompletionRequest, model="", prompt="")
    return backend, holder(**fields)


def placeholder_maps(groups: Iterable[Any]) -> dict[str, Any]:
    """From 0.6.4: by modality, where its embeddings go among a step's tokens."""
    from vllm.multimodal import base

    maps: dict[str, Any] = defaultdict(lambda: base.MultiModalPlaceholderMap())
    for group in groups:
        own = group.is_prompt and getattr(group, "multi_modal_placeholder_maps", None)
        for modality, places in (own or {}).items():
            maps[modality].extend(places)
    return {modality: places.index_map() for modality, places in maps.items()}
