"""Give a seeded request the random numbers that it gets when it runs alone."""

from __future__ import annotations

from typing import Any

from vllm_hijack.compat.requests import sequences_of

# More rows of noise than a step of like requests draws with vLLM's default `max_num_seqs`.
_MOST_ROWS = 512
#: On a request's settings: its length when it was last recomputed, and the generator's state then.
_RESUMED = "hijack_resumed"


def prepare_groups(
    seq_group_metadata_list: list[Any],
    seq_lens: Any,
    query_lens: Any,
    device: Any,
    generators: dict[str, Any] | None = None,
    cache: Any = None,
    *,
    original: Any,
) -> Any:
    """vLLM seeds a generator at every prefill, even at one that recomputes a preempted request."""
    if not generators:
        return original(seq_group_metadata_list, seq_lens, query_lens, device, generators, cache)
    resumed = {
        index: _rewound(generators[group.request_id], group)
        for index, group in enumerate(seq_group_metadata_list)
        if group.is_prompt and group.request_id in generators
        if any(data.get_output_len() for data in group.seq_data.values())
    }
    prepared = original(seq_group_metadata_list, seq_lens, query_lens, device, generators, cache)
    for index, generator in resumed.items():
        generators[seq_group_metadata_list[index].request_id] = prepared[0][index].generator = (
            generator
        )
    return prepared


def _rewound(generator: Any, group: Any) -> Any:
    """A draft model's prefill shares the generator, and must repeat the same draw, not add one."""
    [data], notes = group.seq_data.values(), vars(group.sampling_params)
    length, state = notes.get(_RESUMED, (None, None))
    if length == data.get_output_len():
        return generator.set_state(state)
    notes[_RESUMED] = data.get_output_len(), generator.get_state()
    return generator


def multinomial(probs: Any, num_samples: int, seq_groups: Any = None, *, original: Any) -> Any:
    """vLLM draws the largest `n` of the step for every row, and counts rows that don't sample."""
    import torch

    if seq_groups is None:
        if num_samples > 1 and len(probs) * num_samples > _MOST_ROWS:
            return torch.multinomial(probs.nan_to_num(1), num_samples, replacement=True)
        return original(probs, num_samples)
    sampling = [group for group in seq_groups if group.do_sample]
    if num_samples == 1:
        return original(probs, 1, sampling)
    tokens = torch.zeros(len(probs), num_samples, dtype=torch.long, device=probs.device)
    sizes = [len(group.seq_ids) for group in sampling]
    for group, rows, drawn in zip(sampling, probs.split(sizes), tokens.split(sizes)):
        own = sequences_of(group.sampling_params) if group.is_prompt else 1
        drawn[:, :own] = original(rows, own, [group])
    return tokens
