"""One side of `verify --against-stock`: an engine with the user's flags, on or off."""

from __future__ import annotations

import dataclasses
import traceback
from typing import Any

import torch

from vllm_hijack import layer
from vllm_hijack.compat import configs
from vllm_hijack.core import child
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.runtime import bench
from vllm_hijack.verify.engine import SHORT, greedy, prompts_for

from vllm import LLM, EngineArgs
from vllm.entrypoints.openai.cli_args import make_arg_parser
from vllm.lora.request import LoRARequest
from vllm.utils import FlexibleArgumentParser

_TIMED_RUNS, _TIMED_TOKENS, _BATCH = 3, 64, 32


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> None:
        raise UnsupportedError(f"vLLM can't take these flags: {message}. See `vllm serve --help`.")


def run(
    engine: dict[str, Any], flags: list[str], prompt_tokens: int, new_tokens: int
) -> dict[str, Any]:
    """The flags are the server's, so that a command line can be pasted. Its own are ignored."""
    parser = make_arg_parser(_Parser())
    parser.set_defaults(**engine)
    given = parser.parse_args(flags)
    wanted, usual = EngineArgs.from_cli_args(given), EngineArgs.from_cli_args(parser.parse_args([]))
    own = {field.name: getattr(wanted, field.name) for field in dataclasses.fields(wanted)}
    shown = {name: str(value) for name, value in own.items() if value != getattr(usual, name)}
    if wanted.pipeline_parallel_size > 1:
        raise UnsupportedError("verify can't run a pipeline. Leave out --pipeline-parallel-size.")
    adapters = [LoRARequest(m.name, n, m.path) for n, m in enumerate(given.lora_modules or (), 1)]
    try:
        found = _measure(LLM(**own), adapters, prompt_tokens, new_tokens)
    except _Unfit as error:
        raise UnsupportedError(error) from None
    except Exception as error:  # which side fails is itself the finding
        traceback.print_exc()
        found = {"failure": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    status, count = layer.status(), torch.cuda.device_count()
    return {
        **found,
        "engine": {**engine, **shown},
        "profile": status.profile or "off",
        "patches": [patch.id for patch in status.patches if patch.state == "applied"],
        "devices": [torch.cuda.get_device_name(index) for index in range(count)],
    }


class _Unfit(Exception):
    """No comparison can be made, on either side."""


def _measure(llm: Any, adapters: list[Any], prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    model = llm.llm_engine.model_config
    if configs.is_encoder_decoder(model) or configs.embeds(model):
        raise _Unfit(f"verify takes a causal language model, and {model.model} is none.")
    longest = min(prompt_tokens, model.max_model_len - new_tokens)
    if longest < 1:
        raise _Unfit(f"{new_tokens} new tokens don't fit the context. Lower --new-tokens.")
    prompts = prompts_for(llm, [min(size, longest) for size in (*SHORT, longest)])
    # The second batch finds its prompts in the prefix cache, if there is one.
    rounds = [("in a batch", prompts, None), *(("alone", [own], None) for own in prompts)]
    rounds += [("in a second batch", prompts, None)]
    rounds += [(f"with the adapter {own.lora_name}", prompts, own) for own in adapters]
    answers = []
    for how, batch, adapter in rounds:
        inputs = [{"prompt_token_ids": prompt} for prompt in batch]
        results = llm.generate(inputs, greedy(new_tokens), use_tqdm=False, lora_request=adapter)
        answers += [
            {"how": how, "prompt": own, "tokens": list(r.outputs[0].token_ids), "base": not adapter}
            for own, r in zip(batch, results)
        ]
    dtype = str(model.dtype).removeprefix("torch.")
    return {"answers": answers, "dtype": dtype, "rates": _rates(llm, longest)}


def _rates(llm: Any, length: int) -> dict[str, list[float]]:
    """Tokens a second in each of a few runs."""
    model, scheduler = llm.llm_engine.model_config, llm.llm_engine.scheduler_config
    new_tokens = min(_TIMED_TOKENS, model.max_model_len // 2)
    length, batch = min(length, model.max_model_len // 2), min(_BATCH, scheduler.max_num_seqs)
    rates: dict[str, list[float]] = {}
    for count in dict.fromkeys((1, batch)):
        for seed in range(_TIMED_RUNS):  # other prompts each time, which no cache holds
            prompts = bench.random_prompts(
                count, length, model.get_vocab_size(), count * _TIMED_RUNS + seed
            )
            found = bench.measure(llm, prompts, new_tokens)
            for phase in ("prefill", "decode"):
                rate = found[f"{phase}_tokens_per_second"]
                rates.setdefault(f"{phase}, batch of {count}", []).append(rate)
    return rates


if __name__ == "__main__":
    child.answer(run)
