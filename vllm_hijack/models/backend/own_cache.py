"""The slower path: one sequence at a time, each with the cache that the model itself makes.

A cache is used only for the very tokens that it was made from. Whatever vLLM does to a sequence,
the worst that can follow is that the sequence is computed again.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from vllm_hijack.models.backend.build import call, logits_of

#: How to step a model, best first: hand its cache back to it; the same, starting it on a cache
#: with the methods that transformers has since dropped; let it prepare its inputs as `generate`
#: does; or keep no cache, and compute the whole sequence for every token.
WAYS = ("direct", "old_methods", "prepared", "uncached")

#: No cache is kept for a shorter sequence. Several models misplace a convolution's state when the
#: prompt is shorter than its kernel, and so few tokens cost little to compute again.
SHORTEST = 8

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class _OldCache(DynamicCache):
    @property
    def seen_tokens(self) -> int:
        return self.get_seq_length()

    def get_max_length(self) -> None:
        return None

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        return self.get_seq_length(layer_idx)


class Stepper:
    """Runs a model on one sequence."""

    def __init__(self, model: Any, way: str) -> None:
        self._model, self._way = model, way
        # Dynamic rope keeps the frequencies of the longest sequence yet, whoever's that was.
        self._tables = [
            (state, dict(state))
            for module in model.modules()
            if not module._modules and (module._buffers or "Rotary" in type(module).__name__)
            for state in (vars(module), module._buffers)
        ]

    def __call__(
        self, tokens: Sequence[int], cache: dict[str, Any], rows: int = 1
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """The last `rows` logits and the new cache. `cache` is empty, or lacks one token."""
        for state, at_first in self._tables:
            state.clear()
            state.update(at_first)
        model, start = self._model, len(tokens) - 1 if cache else 0
        ids = torch.tensor([tokens], device=model.device)
        inputs = {
            "attention_mask": torch.ones_like(ids),
            "cache_position": torch.arange(start, len(tokens), device=ids.device),
            "use_cache": self._way != "uncached",
            **cache,
        }
        if self._way == "old_methods" and not cache:
            inputs["past_key_values"] = _OldCache()
        if self._way == "prepared":
            inputs = model.prepare_inputs_for_generation(ids, **inputs)
        else:
            inputs["input_ids"] = ids[:, start:]
        output = call(model, **{**inputs, "logits_to_keep": rows, "num_logits_to_keep": rows})
        names = () if self._way == "uncached" or len(tokens) < SHORTEST else _CACHE_NAMES
        fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
        kept = {name: fields[name] for name in names if fields.get(name) is not None}
        return logits_of(output)[-rows:], kept


@dataclass
class _Entry:
    request: str
    tokens: list[int]
    cache: dict[str, Any]


@dataclass
class Wanted:
    """A sequence in a step, whose last `rows` tokens need logits."""

    request: str
    sequence: int
    tokens: list[int]
    rows: int


class Sequences:
    """The caches of the running sequences."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._entries: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def forget(self, requests: Sequence[str]) -> None:
        ended = set(requests)
        self._entries = {k: e for k, e in self._entries.items() if e.request not in ended}

    def step(self, batch: Sequence[Wanted], decodes: bool) -> list[torch.Tensor]:
        """Each sequence's logits. vLLM decodes all running sequences in one step, or none."""
        caches = self._claim(batch)
        if decodes:  # so the others have ended or been preempted
            self._entries.clear()
        results = []
        for wanted in batch:
            logits, cache = self._stepper(wanted.tokens, caches.pop(wanted.sequence), wanted.rows)
            self._entries[wanted.sequence] = _Entry(wanted.request, wanted.tokens, cache)
            results.append(logits.clone())  # not a view, which would keep a whole prompt's
        return results

    def _claim(self, batch: Sequence[Wanted]) -> dict[int, dict[str, Any]]:
        """A cache for each sequence, before any changes. A fork gets a copy of its parent's."""
        by_request: dict[str, list[_Entry]] = {}
        for entry in self._entries.values():
            by_request.setdefault(entry.request, []).append(entry)
        caches: dict[int, dict[str, Any]] = {}
        taken = set()
        for wanted in batch:
            past = wanted.tokens[:-1]
            fitting = [e for e in by_request.get(wanted.request, ()) if e.tokens == past]
            free = [entry for entry in fitting if id(entry) not in taken]
            if wanted.rows > 1 or not fitting:
                caches[wanted.sequence] = {}
            elif free:
                caches[wanted.sequence] = free[0].cache
                taken.add(id(free[0]))
            else:
                caches[wanted.sequence] = copy.deepcopy(fitting[0].cache)
        return caches
