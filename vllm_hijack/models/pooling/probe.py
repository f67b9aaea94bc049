"""Find out, on a stand-in, how one of transformers' classes may be run for pooling."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from vllm_hijack.checkpoint import rope
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.models.backend.census import Census
from vllm_hijack.models.backend.stand_in import StandIn, alike, brief, sandbox
from vllm_hijack.models.pooling import whole

_TOKENS = (5, 11, 7, 13, 4, 9, 6, 12)
_SHORT = 5


def probe(hf_class: type, model_config: Any) -> None:
    """Complete the model's recipe, or raise UnsupportedError."""
    facts, text = facts_of(model_config), torch.tensor(_TOKENS)
    assert facts.pooling is not None
    with sandbox():
        try:
            model = whole.build(hf_class, model_config.hf_config)
            with StandIn(model), whole.reading(model, [text, text[:_SHORT]]):
                census = Census(model, _SHORT)
                with census.watching():
                    [alone] = whole.read(model, [text[:_SHORT]])
                pads = alike(whole.read(model, [text, text[:_SHORT]])[1], alone)
                apart = alike(whole.read(model, [text[-_SHORT:], text[:_SHORT]])[1], alone)
        except Exception as error:  # the model's code, which may raise anything
            raise UnsupportedError(
                f"{hf_class.__name__} can't pool token ids alone ({brief(error)}). Check that it "
                "is a model of text, and that it runs with this transformers."
            ) from error
    if not apart:
        raise UnsupportedError(
            f"{hf_class.__name__} gives a text another result beside other texts, or at another "
            "time. Run it with transformers."
        )
    length = min(model_config.max_model_len, whole.longest(model) or model_config.max_model_len)
    # Past this, rope follows the longest text of a batch.
    pads = pads and length <= rope.original_context(model_config.hf_text_config)
    model_config.max_model_len = length
    facts.pooling = replace(facts.pooling, pads=pads, kept=census.parts().kept)
