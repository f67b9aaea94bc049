"""Score a prompt's tokens a few rows at a time, before the sampler and apart from it.

vLLM's sampler holds several tables of all the prompt's rows by the whole vocabulary.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from vllm_hijack.compat.configs import keeps_only_paged_state
from vllm_hijack.compat.requests import PROMPT_SCORES

ROWS = 256


def execute_model(self: Any, model_input: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
    step = model_input.sampling_metadata
    prefills = step is not None and model_input.attn_metadata.num_prefills
    # Multi-step keeps a step's rows for the next, and a model's own cache advances with its logits.
    if not (prefills and _is_in_parts(step) and keeps_only_paged_state(self)):
        return original(self, model_input, *args, **kwargs)
    model, own = self.model, vars(self.model).get("compute_logits")
    model.compute_logits = partial(_compute_logits, model.compute_logits, self.lora_manager)
    try:
        return original(self, model_input, *args, **kwargs)
    finally:
        del model.compute_logits
        if own:
            model.compute_logits = own


def _is_in_parts(step: Any) -> bool:
    """Other ranks know only the rows and their count, and must split them as the driver does."""
    asked = any(group.prompt_logprob_indices for group in step.seq_groups or ())
    return asked or len(step.selected_token_indices) > ROWS


def _compute_logits(compute: Any, adapters: Any, hidden: Any, step: Any) -> Any:
    """Returns the logits of the rows that sample, and leaves `step` with only those."""
    import torch

    from vllm.model_executor.layers.logits_processor import _apply_logits_processors

    groups, kept, count = step.seq_groups or [], [], len(step.selected_token_indices)
    sampled = [row for group in groups for row in group.sample_indices]
    scores: dict[int, list[Any]] = {i: [] for i, g in enumerate(groups) if g.prompt_logprob_indices}
    part = copy.copy(step)
    part.seq_groups = []  # so that no logits processor runs yet
    for start in range(0, count, ROWS):
        rows = range(start, min(start + ROWS, count))
        part.selected_token_indices = step.selected_token_indices[start : rows.stop]
        with _adapters_of(rows, adapters):
            logits = compute(hidden, part)
        if logits is None or not groups:  # another rank samples
            continue
        for index, entries in scores.items():
            entries += _score(groups[index], logits, rows)
        kept.append(logits[[row - start for row in sampled if row in rows]])
    if not kept:
        return None
    _keep_only(sampled, step)
    setattr(step, PROMPT_SCORES, scores)
    return _apply_logits_processors(torch.cat(kept), step)


def _score(group: Any, logits: Any, rows: range) -> list[dict[int, Any]]:
    """The entries for those of the group's prompt tokens whose logits are among `rows`."""
    import torch

    from vllm.model_executor.layers.sampler import _get_next_prompt_tokens
    from vllm.sequence import Logprob

    first, params = group.prompt_logprob_indices[0], group.sampling_params
    skipped = max(rows.start - first, 0)
    tokens = _get_next_prompt_tokens(group)[skipped : max(rows.stop - first, 0)]
    if not tokens:
        return []
    start = first + skipped - rows.start
    table = (logits[start : start + len(tokens)].float() / (params.temperature or 1)).log_softmax(1)
    own = table.gather(1, torch.tensor(tokens, device=table.device)[:, None])
    ranks = (table > own).sum(1, dtype=torch.int32) + 1
    best = table.topk(params.prompt_logprobs)
    columns = (own[:, 0], ranks, best.indices, best.values)
    return [
        {
            token: Logprob(value, rank),
            **{id: Logprob(v, place) for place, (id, v) in enumerate(zip(ids, values), 1)},
        }
        for token, value, rank, ids, values in zip(tokens, *(c.tolist() for c in columns))
    ]


def _keep_only(sampled: list[int], step: Any) -> None:
    import torch

    places = {row: place for place, row in enumerate(sampled)}
    for group in step.seq_groups:
        group.prompt_logprob_indices.clear()
        group.sample_indices[:] = [places[row] for row in group.sample_indices]
    step.selected_token_indices = step.selected_token_indices[sampled]
    for kind, rows in step.categorized_sample_indices.items():
        moved = [places[row] for row in rows.tolist()]
        step.categorized_sample_indices[kind] = torch.tensor(moved).to(rows)


@contextmanager
def _adapters_of(rows: range, adapters: Any) -> Iterator[None]:
    """Show the head which adapter each of these rows has, as if they were the whole step."""
    if adapters is None:
        yield
        return
    import torch

    mapping = adapters._adapter_manager.punica_wrapper
    whole, part = dict(vars(mapping)), slice(rows.start, rows.stop)
    slots = mapping.sampler_indices_padded[part] // len(mapping.sampler_indices_padded)
    mapping._sampler_indices = mapping.sampler_indices[part]
    mapping._sampler_indices_padded = slots * len(rows) + torch.arange(len(rows)).to(slots)
    mapping.indices_len = [whole["indices_len"][0], len(rows), len(rows), *whole["indices_len"][3:]]
    try:
        yield
    finally:
        vars(mapping).update(whole)


def next_prompt_tokens(original: Any, seq_group: Any) -> Any:
    return original(seq_group) if seq_group.prompt_logprob_indices else ()


def get_logprobs(
    logprobs: Any, sampling_metadata: Any, sample_results: Any, *, original: Any
) -> Any:
    prompts, samples = original(logprobs, sampling_metadata, sample_results)
    for _ in range(len(sample_results) - len(prompts)):  # with no row at all, vLLM gives one entry
        prompts.append(None)
        samples.append([])
    for index, entries in getattr(sampling_metadata, PROMPT_SCORES, {}).items():
        prompts[index] = entries
    return prompts, samples


def sampling_tensors(
    cls: type, sampling_metadata: Any, *args: Any, original: Any, **kwargs: Any
) -> Any:
    """vLLM leaves room for prompts' rows among the penalties only if the last request has some."""
    groups = sampling_metadata.seq_groups
    if asking := next(filter(attrgetter("prompt_logprob_indices"), groups), None):
        last = copy.copy(asking)
        last.prompt_logprob_indices = last.sample_indices = []
        sampling_metadata = SimpleNamespace(seq_groups=[*groups, last])
    return original(cls, sampling_metadata, *args, **kwargs)


def preempt_by_recompute(original: Any, self: Any, seq_group: Any) -> None:
    """The prompt is computed again, but each of its tokens must be reported once."""
    if seq_group.seqs[0].get_output_len():
        seq_group.sampling_params.prompt_logprobs = None
    else:
        seq_group.prompt_logprobs = None
    original(self, seq_group)
