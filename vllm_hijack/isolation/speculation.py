"""Speculate only where the answer stays the request's own."""

from __future__ import annotations

from typing import Any


def should_disable(self: Any, execute_model_req: Any, *, original: Any) -> bool:
    """Mark the requests that take one token a step. Returns whether the whole step does."""
    groups = execute_model_req.seq_group_metadata_list
    room = self.scorer_worker.max_model_len - execute_model_req.num_lookahead_slots
    any_drafts = False
    for group in groups:
        params, [data] = group.sampling_params, group.seq_data.values()  # forks are refused
        # A seed's numbers would be spent differently as drafts fall, which preemption changes.
        seeded = params.seed is not None and params.temperature > 0
        # A processor may keep state, and would be shown tokens that are then rejected.
        if seeded or params.logits_processors or data.get_len() > room:
            group.num_speculative_tokens = 0
        else:
            any_drafts = True
    return not any_drafts or original(self, execute_model_req)


def verify_tokens(self: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
    """No draft is of a seeded request now, and one seed would spoil the other rows' noise."""
    generators, self.generators = self.generators, None
    try:
        return original(self, *args, **kwargs)
    finally:
        self.generators = generators


def target_group(
    seq_group_metadata: Any,
    seq_id: int,
    target_seq_id: int,
    token_ids: list[int],
    sampling_params: Any,
    *,
    original: Any,
) -> Any:
    """vLLM scores a sampled request's drafts at temperature 1, with no top-k or penalty."""
    own = seq_group_metadata.sampling_params
    return original(seq_group_metadata, seq_id, target_seq_id, token_ids, own)
