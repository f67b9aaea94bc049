"""Detokenize a prompt's log-probabilities in time that is linear in its length."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

_WINDOW = 64
# Enough tokens before a window for the detokenizer to find the start of a character and a word.
_LEAD_IN = 16


def decode_in_windows(
    original: Any, self: Any, seq_group: Any, prompt_logprobs: list[Any], position_offset: int
) -> None:
    """vLLM copies the whole prompt for each candidate, and loses its place between chunks."""
    from vllm.sequence import Logprob

    sequence = copy.copy(seq_group.get_seqs()[0])
    tokens = sequence.get_token_ids()
    group = SimpleNamespace(sampling_params=seq_group.sampling_params, get_seqs=lambda: [sequence])
    for first in range(0, len(prompt_logprobs), _WINDOW):
        entries, start = prompt_logprobs[first : first + _WINDOW], position_offset + first
        before = tokens[max(start - _LEAD_IN, 0) : start]
        lead_in = [{token: Logprob(0)} if i else None for i, token in enumerate(before)]
        sequence.get_token_ids = (before + tokens[start : start + len(entries)]).copy
        original(self, group, lead_in + entries, 0)
