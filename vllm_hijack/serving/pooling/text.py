"""From a text, or a pair of texts, to the ids that sentence-transformers would give the model."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.core.facts import facts_of
from vllm_hijack.serving import offline
from vllm_hijack.serving.body import check_text, longest_text


class Encoded(NamedTuple):
    ids: list[int]
    #: Which text of a pair each token belongs to, for a model that is told.
    types: list[int] | None


def limit_of(model_config: Any, asked: Any, pair: bool = False) -> int | None:
    """The most tokens to keep. With None, an input that is too long is refused."""
    most, recipe = model_config.max_model_len, facts_of(model_config).pooling
    if asked is None:
        return most if pair or (recipe and recipe.truncates) else None
    if type(asked) is not int or not (asked == -1 or 0 < asked <= most):
        raise UnsupportedError(
            f"truncate_prompt_tokens must be from 1 to {most}, or -1 for {most}, and not "
            f"{shorten(asked)}."
        )
    return most if asked == -1 else asked


def in_engine(model_config: Any, tokenizer: Any, text: str) -> list[int]:
    asked = getattr(offline.PARAMS.get(), "truncate_prompt_tokens", None)
    return encode(model_config, tokenizer, [text], asked).ids


def encode(
    model_config: Any, tokenizer: Any, texts: list[str], asked: Any, special: bool = True
) -> Encoded:
    """`asked` is the request's `truncate_prompt_tokens`."""
    limit, length = limit_of(model_config, asked, len(texts) > 1), model_config.max_model_len
    if recipe := facts_of(model_config).pooling:
        texts = [recipe.prefix + texts[0], *texts[1:]]
        texts = [text.lower() for text in texts] if recipe.lower_case else texts
    from_left = bool(recipe and recipe.from_left)  # vLLM sets its tokenizers to cut the start
    if limit:  # the rest would be tokenized only to be cut
        most = longest_text(length)
        texts = [text[-most:] if from_left else text[:most] for text in texts]
    for text in texts:
        check_text(text, length)
    options: dict[str, Any] = {"add_special_tokens": special, "verbose": False}
    # A fast tokenizer is shared between threads, and would be locked to truncate by itself.
    if limit and not tokenizer.is_fast:
        tokenizer = copy.copy(tokenizer)
        tokenizer.truncation_side = "left" if from_left else "right"
        options.update(truncation=True, max_length=limit)
    whole = tokenizer(*([text] for text in texts), **options)
    ids, types = whole["input_ids"][0], whole.get("token_type_ids", [[]])[0]
    if limit and len(ids) > limit:
        kept = _kept(whole.sequence_ids(), limit, from_left)
        ids, types = [ids[n] for n in kept], [types[n] for n in kept if types]
    return Encoded(ids, types if any(types) else None)


def _kept(owners: list[int | None], limit: int, from_left: bool) -> list[int]:
    """The places that stay when the longer text is cut first. Special tokens belong to neither."""
    texts = [[n for n, owner in enumerate(owners) if owner == text] for text in (0, 1)]
    if (room := limit - owners.count(None)) < 0:
        raise UnsupportedError(
            f"truncate_prompt_tokens={limit} has no room for the model's special tokens. Raise it."
        )
    shorter, longer = sorted(texts, key=len)
    share = min(len(shorter), room // 2)
    cut = set()
    for places, count in ((shorter, share), (longer, room - share)):
        cut.update((places[::-1] if from_left else places)[count:])
    return [n for n in range(len(owners)) if n not in cut]


def cut_ids(model_config: Any, ids: list[int], asked: Any) -> list[int]:
    """Ids are cut only on request, and then to their end, as vLLM does."""
    return ids if asked is None else ids[-(limit_of(model_config, asked) or 0) :]
