"""Speed and memory of the models that vLLM has no class for.

    python benchmarks/new_models.py JUDGE [dense] [hybrid] [loading] [requests]

Run it with transformers 5 beside vLLM. JUDGE is a Python whose torch transformers 5 supports. Each
measurement has a process of its own. With none named, all are taken. Linux only.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

from resident import status

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Random weights, in the shape of Qwen3.5-0.8B and in that of a small mixture of experts.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        **{"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 8},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": 32},
    },
}
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def save(folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for name, sizes in SHAPES.items():
        config = AutoConfig.for_model(name, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(Path(folder, name))
    # SmolLM3's code computes SmolLM2 if every layer has rope, and vLLM has no class for it.
    model = AutoModelForCausalLM.from_pretrained(DENSE)
    model.save_pretrained(Path(folder, "unknown"))
    settings = {**model.config.to_diff_dict(), "model_type": "smollm3"}
    settings["architectures"] = ["SmolLM3ForCausalLM"]
    settings["no_rope_layers"] = [1] * model.config.num_hidden_layers
    Path(folder, "unknown/config.json").write_text(json.dumps(settings))


def transformers_rates(model: str, sequences: int) -> dict[str, float]:
    """In its faster dtype. Without instructions for it, bfloat16 takes many times as long."""
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if "_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32
    own = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    prompts = torch.randint(1000, 2000, (sequences, PROMPT_TOKENS))

    def seconds(count: int, ids: Any = prompts) -> float:
        start, lengths = time.perf_counter(), {"min_new_tokens": count, "max_new_tokens": count}
        own.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return time.perf_counter() - start

    seconds(2, prompts[:, :8])
    return _rates(sequences, seconds(1), seconds(NEW_TOKENS))


def _rates(sequences: int, first: float, whole: float) -> dict[str, float]:
    decode = sequences * (NEW_TOKENS - 1) / (whole - first)
    return {"decode": decode, "with prefill": sequences * NEW_TOKENS / whole}


def _engine(model: str, route: str = "auto") -> Any:
    from vllm import LLM

    os.environ["VLLM_HIJACK_ROUTE"] = route
    sizes = {"max_model_len": 512, "max_num_seqs": 16, "swap_space": 0}
    return LLM(model, dtype="bfloat16", skip_tokenizer_init=True, **sizes)


def our_rates(models: list[list[str]], sequences: int, rounds: int) -> list[dict[str, float]]:
    """For each model and its route. Their engines take turns, so they meet the same machine."""
    from vllm_hijack.runtime.bench import measure, random_prompts

    def rates(llm: Any, seed: int) -> dict[str, float]:
        found = measure(llm, random_prompts(sequences, PROMPT_TOKENS, 8000, seed), NEW_TOKENS)
        first = sequences * PROMPT_TOKENS / found["prefill_tokens_per_second"]
        rest = sequences * (NEW_TOKENS - 1) / found["decode_tokens_per_second"]
        return _rates(sequences, first, first + rest)

    engines = [_engine(*own) for own in models]
    for llm in engines:
        measure(llm, random_prompts(sequences, 8, 8000, 0), 2)
    runs = [[rates(llm, seed) for llm in engines] for seed in range(rounds)]
    return [_medians(list(own)) for own in zip(*runs)]


def _medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def loading(model: str, route: str) -> float:
    """The peak growth of the resident set, mapped files included, over the size of the weights."""
    from vllm_hijack.runtime.bench import measure

    before = status("VmRSS")
    measure(_engine(model, route), [[5, 6, 7]], 2)
    return (status("VmHWM") - before) / Path(model, "model.safetensors").stat().st_size


def resident(model: str) -> list[int]:
    """MiB after each 200 of 1,000 requests."""
    from vllm_hijack.runtime.bench import measure, random_prompts

    llm, sizes = _engine(model), []
    for seed in range(5):
        measure(llm, random_prompts(200, 1, 8000, seed), 2)
        sizes.append(status("VmRSS") >> 20)
    return sizes


def job(function: Any, *args: Any, python: str | None = None) -> Any:
    """Run in a new process: with vllm_hijack, or without it in another `python`."""
    quiet = {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    ours = {} if python else {"VLLM_HIJACK_PROFILE": "cpu"}
    command = [python or sys.executable, __file__, "--job", function.__name__, json.dumps(args)]
    done = subprocess.run(command, env={**os.environ, **quiet, **ours}, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode()[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def show(title: str, results: dict[str, dict[str, float]]) -> None:
    """The first result is the baseline."""
    base = next(iter(results.values()))
    for name, own in results.items():
        cells = (f"{key} {own[key]:.1f}/s ({own[key] / base[key]:.2f})" for key in own)
        print(f"{title}, {name}: {', '.join(cells)}", flush=True)


def main(judge: str, *chosen: str) -> None:
    chosen = chosen or ("dense", "hybrid", "loading", "requests")
    with tempfile.TemporaryDirectory() as folder:
        job(save, folder, python=judge)
        unknown, hybrid = f"{folder}/unknown", f"{folder}/qwen3_5_text"
        if "dense" in chosen:
            rates = job(our_rates, [[DENSE], [unknown], [unknown, "transformers"]], 1, 15)
            names = "Llama's class", "read at start-up", "on the backend"
            show("SmolLM2-135M, 1 sequence", dict(zip(names, rates)))
        if "hybrid" in chosen:
            rates = [job(transformers_rates, hybrid, 16, python=judge)]
            rates += job(our_rates, [[hybrid], [hybrid, "transformers"]], 16, 1)
            names = "transformers", "native class", "on the backend"
            show("Qwen3.5-0.8B's shape, 16 sequences", dict(zip(names, rates)))
        for name, route in product(SHAPES, ("auto", "transformers")) if "loading" in chosen else ():
            peak = job(loading, f"{folder}/{name}", route)
            print(f"{name}, route {route}: peak memory {peak:.2f} of the weights", flush=True)
        if "requests" in chosen:
            print(f"Resident MiB after each 200 requests: {job(resident, hybrid)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    elif sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
