"""vllm_hijack against transformers and llama.cpp, in turns on the same cores. Writes JSON.

Each engine lives in a process of its own, and sleeps while another runs.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import random
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import contenders
from tqdm import tqdm

from vllm_hijack.ops.cpu import library

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Sequences, and tokens in each prompt.
CASES = {"single": (1, 128), "batch": (16, 128), "long": (1, 2000)}
NEW_TOKENS = 64
RATES = ("prefill_tokens_per_second", "decode_tokens_per_second")
GGUF = ("F16", "BF16", "Q8_0", "Q4_0")
SAMPLING = {
    "top-p": {"temperature": 1, "top_p": 0.95, "logprobs": 1, "seed": 1},
    "top-k": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
}

_engine: list[contenders.Contender] = []


class Entrant(NamedTuple):
    #: Of several with one name, the report shows the fastest.
    name: str
    #: A function of `contenders`, and its arguments. Entrants with the same share a process.
    setup: tuple[str, ...]
    sampling: str = ""


def entrants(model: str, files: Path) -> Iterator[Entrant]:
    yield Entrant("ours 16-bit", ("layer", model))
    yield from (Entrant(f"ours {name}", ("layer", model), name) for name in SAMPLING)
    yield Entrant("ours backend", ("layer", model, "transformers"))
    yield Entrant("ours GPTQ", ("layer", str(files / "gptq")))
    for kind in GGUF:
        path = str(files / f"{kind}.gguf")
        if kind.startswith("Q"):
            yield Entrant(f"ours {kind}", ("layer", path))
        yield from (Entrant(f"llama.cpp {kind}", ("llama_cpp", path, f)) for f in ("on", "off"))
    for dtype in ("float32", "bfloat16") if library.load().has_avx512_bf16() else ("float32",):
        yield Entrant("transformers", ("transformers", model, dtype))


def _start(kind: str, *arguments: str) -> None:
    _engine[:] = [getattr(contenders, kind)(*arguments)]


def _run(prompts: contenders.Prompts, new: int, sampling: str = "") -> dict[str, Any]:
    return _engine[0](prompts, new, **SAMPLING.get(sampling, {}))


def _prompts(sequences: int, length: int, seed: int) -> contenders.Prompts:
    chance = random.Random(seed)
    return [chance.choices(range(1000, 20000), k=length) for _ in range(sequences)]


def compare(given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    chosen = [own for own in entrants(given.model, given.files) if re.search(given.only, own.name)]
    with ExitStack() as stack:
        processes = {}
        for setup in dict.fromkeys(own.setup for own in chosen):
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            processes[setup] = stack.enter_context(process)
            process.submit(_start, *setup).result()
            process.submit(_run, _prompts(1, 128, 0), 4).result()
        for sequences, length in (CASES[name] for name in given.cases):
            runs: dict[Entrant, list[dict[str, Any]]] = {own: [] for own in chosen}
            for seed in tqdm(range(1, given.rounds + 1), f"{sequences} x {length}"):
                for own, done in runs.items():
                    task = _prompts(sequences, length, seed), NEW_TOKENS, own.sampling
                    done.append(processes[own.setup].submit(_run, *task).result())
            for own, done in runs.items():
                yield {
                    "sequences": sequences,
                    "prompt_tokens": length,
                    "engine": own.name,
                    "setting": " ".join(own.setup[2:]),
                    **{rate: [round(run[rate], 1) for run in done] for rate in RATES},
                    # Evidence that all compute the same model.
                    "first_tokens": [tokens[0] for tokens in done[0]["tokens"]],
                }


def sizes(model: str, files: Path) -> dict[str, Any]:
    """What a token costs at the least: bytes of weights read, and weights multiplied."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    hidden, heads = config.hidden_size, config.num_attention_heads + config.num_key_value_heads
    layer = hidden * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    body, head = config.num_hidden_layers * layer, config.vocab_size * hidden
    return {
        "body": body,
        "head": head,
        "bytes": {
            "16-bit": 2 * (body + head),
            "GPTQ": sum(own.stat().st_size for own in files.glob("gptq/*.safetensors")),
            **{own.stem: own.stat().st_size for own in files.glob("Q*.gguf")},
        },
    }


def machine(scratch: Path) -> dict[str, Any]:
    source, program = Path(__file__).with_name("limits.c"), scratch / "limits"
    subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
    read, computed = map(float, subprocess.check_output([program]).split())
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    packages = ("vllm", "torch", "transformers", "llama-cpp-python")
    return {
        "processor": next(line.partition(": ")[2] for line in lines if "model name" in line),
        "cores": len(os.sched_getaffinity(0)),
        "kernels": library.variants(),
        "read_gb_per_second": read,
        "gflop_per_second": computed,
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, help="the folder of to_gguf.py, with to_gptq.py's gptq")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", default="", help="a pattern of the engines' names")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["single", "batch"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = {"machine": machine(Path(folder)), "model": given.model}
    report.update(sizes=sizes(given.model, given.files), results=list(compare(given)))
    given.out.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
