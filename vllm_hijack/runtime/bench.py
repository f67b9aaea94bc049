"""Time `LLM.generate`. Run as a module, this is the process behind `vllm-hijack bench`."""

from __future__ import annotations

import random
import resource
import statistics
import time
from typing import Any

import torch
from tqdm import tqdm

from vllm_hijack import layer
from vllm_hijack.core import child
from vllm_hijack.core.errors import UnsupportedError

from vllm import LLM, SamplingParams


def random_prompts(sequences: int, tokens: int, vocabulary: int, seed: int) -> list[list[int]]:
    """Ids from the middle of the vocabulary, since special ones sit at its ends."""
    chance = random.Random(seed)
    ids = range(vocabulary // 4, vocabulary // 2 + 1)
    return [chance.choices(ids, k=tokens) for _ in range(sequences)]


def measure(llm: Any, prompts: list[list[int]], new_tokens: int, **sampling: Any) -> dict[str, Any]:
    """One call. Prefill lasts until every sequence has a token, and decode is the rest."""
    settings = SamplingParams(
        **{"temperature": 0, **sampling}, max_tokens=new_tokens, ignore_eos=True
    )
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.time()  # the clock of vLLM's metrics
    results = llm.generate(inputs, settings, use_tqdm=False)
    end, firsts = time.time(), [result.metrics.first_token_time for result in results]
    tokens = [list(result.outputs[0].token_ids) for result in results]
    return {
        "prefill_tokens_per_second": sum(map(len, prompts)) / (max(firsts) - start),
        "decode_tokens_per_second": sum(len(own) - 1 for own in tokens) / (end - max(firsts)),
        "seconds_to_first_token": statistics.mean(firsts) - start,
        "tokens": tokens,
    }


def peak_memory() -> int:
    """The most bytes of the host's memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def bench(
    engine: dict[str, Any], sequences: list[int], prompt_tokens: int, new_tokens: int, rounds: int
) -> dict[str, Any]:
    llm = LLM(**engine)
    model = llm.llm_engine.model_config
    if prompt_tokens + new_tokens > model.max_model_len:
        raise UnsupportedError(
            f"{prompt_tokens} + {new_tokens} tokens are more than the model's context of "
            f"{model.max_model_len}. Lower --prompt-tokens or --new-tokens."
        )
    cases = []
    with tqdm(total=len(sequences) * (rounds + 1), desc="Measuring", unit="run") as bar:
        for count in sequences:
            runs = []
            for seed in range(rounds + 1):  # the first one only warms up
                prompts = random_prompts(count, prompt_tokens, model.get_vocab_size(), seed)
                runs.append(measure(llm, prompts, new_tokens if seed else 2))
                del runs[-1]["tokens"]
                bar.update()
            medians = {key: statistics.median(run[key] for run in runs[1:]) for key in runs[0]}
            cases.append({"sequences": count, **medians})
    profile, device = layer.current_profile(), llm.llm_engine.device_config.device_type
    on_device = getattr(getattr(torch, device, None), "max_memory_allocated", None)
    return {
        "model": model.model,
        "profile": profile.name if profile else "off",
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "rounds": rounds,
        "cases": cases,
        "peak_memory": peak_memory(),
        "peak_device_memory": on_device() if on_device else None,
    }


if __name__ == "__main__":
    child.answer(bench)
