"""vLLM's sampler in one native call, with no table of probabilities."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any, Callable

import torch

from vllm_hijack.compat.requests import PROMPT_SCORES, sequences_of
from vllm_hijack.ops.cpu import kernels, sampling
from vllm_hijack.ops.cpu.records import is_dense
from vllm_hijack.ops.nucleus import lowest_kept

from vllm.model_executor.layers import sampler as vllms
from vllm.sampling_params import SamplingType
from vllm.sequence import Logprob

_DRAWN = (SamplingType.GREEDY, SamplingType.RANDOM, SamplingType.RANDOM_SEED)


def _can_take(group: Any, width: int) -> bool:
    params = group.sampling_params
    if group.prompt_logprob_indices or params.sampling_type not in _DRAWN:
        return False
    few = (params.logprobs or 0) <= min(width, sampling.MOST_LOGPROBS)
    return few and (group.generator is None or sampling.follows_torch())


def _parents(group: Any) -> list[int]:
    """For each token that the group draws, which of its sequences that token follows."""
    if not group.do_sample:
        return []
    params = group.sampling_params
    forks = group.is_prompt and params.sampling_type != SamplingType.GREEDY
    return [0] * sequences_of(params) if forks else list(range(len(group.seq_ids)))


def _draws(group: Any, parents: list[int], width: int) -> Iterator[sampling.Draw]:
    params, count = group.sampling_params, len(parents)
    kind, seeds, chances = params.sampling_type, [0] * count, [0.0] * count
    if parents and kind == SamplingType.RANDOM_SEED:
        seeds = sampling.seeds(group.generator, count, width)
    elif kind == SamplingType.RANDOM:
        chances = torch.rand(count, dtype=torch.float64).tolist()
    heat = 0 if kind == SamplingType.GREEDY else params.temperature
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    for parent, seed, chance in zip(parents, seeds, chances):
        data = group.seq_data[group.seq_ids[parent]]
        seen = data.prompt_token_ids_array, data.output_token_ids_array
        yield sampling.Draw(
            *(group.sample_indices[parent], params.top_k, params.logprobs, seed, chance),
            *(heat, params.top_p, params.min_p, *penalties),
            *(() if penalties == (1, 0, 0) else seen),
        )


def _logprobs(draw: sampling.Draw, entries: list[sampling.Entry]) -> dict[int, Logprob]:
    if draw.logprobs is None:
        return {entries[0][0]: Logprob(inf)}
    return {token: Logprob(value, rank) for token, rank, value in entries}


def _unscored(group: Any) -> list[Any] | None:
    asked = group.is_prompt and group.sampling_params.prompt_logprobs is not None
    return [] if asked else None


def _sample(logits: torch.Tensor, step: Any) -> Any:
    """None if a row has no distribution. Every generator is then as it was."""
    groups, width = step.seq_groups, logits.shape[1]
    states = [(group.generator, group.generator.get_state()) for group in groups if group.generator]
    parents = list(map(_parents, groups))
    draws = [draw for both in zip(groups, parents) for draw in _draws(*both, width)]
    picked = sampling.pick(vllms._apply_min_tokens_penalty(logits, step), draws)
    if picked is None:
        for generator, state in states:
            generator.set_state(state)
        return None
    tokens, tables = (entries[0][0] for entries in picked), map(_logprobs, draws, picked)
    results = [([next(tokens) for _ in own], own) for own in parents]
    scores = getattr(step, PROMPT_SCORES, {})
    prompts = [scores.get(index, _unscored(group)) for index, group in enumerate(groups)]
    samples = [[next(tables) for _ in own] for own in parents]
    return vllms._build_sampler_output(results, step, prompts, samples, on_device_tensors=None)


def forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def sample(self: Any, logits: torch.Tensor, sampling_metadata: Any) -> Any:
        step = sampling_metadata
        # Speculation reads the probabilities.
        wanted = self.include_gpu_probs_tensor or step.skip_sampler_cpu_output
        fit = not wanted and kernels.can_take(logits) and is_dense(logits)
        fit = fit and all(_can_take(group, logits.shape[1]) for group in step.seq_groups)
        output = _sample(logits, step) if fit else None
        return stock(self, logits, step) if output is None else output

    return sample


def top_k_top_p(stock: Callable[..., Any]) -> Callable[..., Any]:
    def truncate(logits: torch.Tensor, p: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        if not kernels.can_take(logits):
            return stock(logits, p, k)
        for row, top_p, top_k in zip(logits, p.tolist(), k.tolist()):
            row.masked_fill_(row < lowest_kept(row, top_k, top_p), -torch.inf)
        return logits

    return truncate
