"""Sampling without vLLM's tables of probabilities, for a step in which no request needs them."""

from __future__ import annotations

from typing import Any, Callable

import torch

from vllm_hijack.ops.cpu import kernels
from vllm_hijack.ops.nucleus import lowest_kept

from vllm.model_executor.layers import sampler as vllms
from vllm.sampling_params import SamplingType

_PLAIN = {
    "logprobs": None,
    "prompt_logprobs": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
}


def _is_plain(group: Any) -> bool:
    params = group.sampling_params
    # A seed must give what it gives in any other batch, and so keeps vLLM's way of drawing.
    unseeded = params.sampling_type in (SamplingType.GREEDY, SamplingType.RANDOM)
    alone = params.n == 1 and (params.best_of or 1) == 1
    return unseeded and alone and all(getattr(params, k) == v for k, v in _PLAIN.items())


def forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def sample(self: Any, logits: torch.Tensor, sampling_metadata: Any) -> Any:
        step, groups = sampling_metadata, sampling_metadata.seq_groups
        # Speculation reads the probabilities.
        wanted = self.include_gpu_probs_tensor or step.skip_sampler_cpu_output
        if wanted or not (kernels.can_take(logits) and all(map(_is_plain, groups))):
            return stock(self, logits, step)
        logits = vllms._apply_min_tokens_penalty(logits, step)
        sampled = [group.sampling_params for group in groups if group.do_sample]
        heats = [p.temperature * (p.sampling_type != SamplingType.GREEDY) for p in sampled]
        for row, params in enumerate(sampled):
            if heats[row] and (params.top_p < 1 or params.top_k > 0):
                scaled = logits[row].float() / heats[row]
                least = lowest_kept(scaled, params.top_k, params.top_p)
                logits[row].masked_fill_(scaled < least, -torch.inf)
        chances = torch.rand(len(heats), dtype=torch.float64).tolist() if any(heats) else heats
        tokens = iter(kernels.pick(logits, heats, chances))
        results = [([next(tokens)], [0]) if group.do_sample else ([], []) for group in groups]
        # With no log-probability asked for, this reads none.
        return vllms._build_sampler_output(
            results, step, *vllms.get_logprobs(logits, step, results), on_device_tensors=None
        )

    return sample


def top_k_top_p(stock: Callable[..., Any]) -> Callable[..., Any]:
    def truncate(logits: torch.Tensor, p: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        if not kernels.can_take(logits):
            return stock(logits, p, k)
        for row, top_p, top_k in zip(logits, p.tolist(), k.tolist()):
            row.masked_fill_(row < lowest_kept(row, top_k, top_p), -torch.inf)
        return logits

    return truncate
