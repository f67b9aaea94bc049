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
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import contenders
from tqdm import tqdm

from vllm_hijack.ops.cpu import library
from vllm_hijack_patches import PATCHES

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
#: Sequences, and tokens in each prompt.
CASES = {"single": (1, 128), "batch": (16, 128), "long": (1, 2000)}
NEW_TOKENS = 64
RATES = ("prefill_tokens_per_second", "decode_tokens_per_second")
OPTIMISATIONS = ",".join(p.id for p in PATCHES if ".cpu_" in p.id or p.id.endswith("packed_qkv"))

_engine: list[contenders.Contender] = []


def _start(kind: str, *arguments: str) -> None:
    _engine[:] = [getattr(contenders, kind)(*arguments)]


def _run(prompts: contenders.Prompts, new: int) -> dict[str, Any]:
    return _engine[0](prompts, new)


def _convert(model: str, path: Path) -> None:
    import to_gguf

    to_gguf.convert(model, path)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _prompts(sequences: int, length: int, seed: int) -> contenders.Prompts:
    chance = random.Random(seed)
    return [chance.choices(range(1000, 20000), k=length) for _ in range(sequences)]


def _fastest_dtype(model: str, process: ProcessPoolExecutor) -> str:
    def seconds(dtype: str) -> float:
        process.submit(_start, "transformers", model, dtype).result()
        run = [process.submit(_run, _prompts(1, 16, 0), 4).result() for _ in range(2)][1]
        return 128 / run[RATES[0]] + NEW_TOKENS / run[RATES[1]]

    return min(("float32", "bfloat16"), key=seconds)


def compare(model: str, scratch: Path, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    only, rounds, gguf = given.engines, given.rounds, scratch / "model.gguf"
    with _process() as helper:
        helper.submit(_convert, model, gguf).result()
        dtype = _fastest_dtype(model, helper) if "transformers" in only else ""
    setups = {
        ("layer", ""): ("layer", model, ""),
        ("unoptimised", ""): ("layer", model, OPTIMISATIONS),
        ("transformers", dtype): ("transformers", model, dtype),
        **{("llama.cpp", f"flash {s}"): ("llama_cpp", str(gguf), s) for s in ("on", "off")},
    }
    with ExitStack() as stack:
        engines = {name: stack.enter_context(_process()) for name in setups if name[0] in only}
        for name, process in engines.items():
            process.submit(_start, *setups[name]).result()
            process.submit(_run, _prompts(1, 128, 0), 4).result()
        for sequences, length in (CASES[name] for name in given.cases):
            runs: dict[Any, list[dict[str, Any]]] = {name: [] for name in engines}
            for seed in tqdm(range(1, rounds + 1), f"{model}, {sequences} x {length}"):
                for name, process in engines.items():
                    if new := _worth_running(name, runs):
                        prompts = _prompts(sequences, length, seed)
                        runs[name].append(process.submit(_run, prompts, new).result())
            for name, own in runs.items():
                yield {
                    "model": model,
                    "sequences": sequences,
                    "prompt_tokens": length,
                    "engine": name[0],
                    "setting": name[1],
                    **{rate: [round(run[rate], 1) for run in own if run[rate]] for rate in RATES},
                    # Evidence that all compute the same model.
                    "first_tokens": [tokens[0] for tokens in own[0]["tokens"]],
                }


def _worth_running(name: Any, runs: dict[Any, list[dict[str, Any]]]) -> int:
    """New tokens to ask for. What ran at under half the faster peer's rate is not run again."""
    peers = [own[0] for (engine, _), own in runs.items() if own and engine != "layer"]
    if not runs[name] or not peers or name[0] == "layer":
        return NEW_TOKENS
    prefill, decode = (2 * runs[name][0][r] > max(peer[r] for peer in peers) for r in RATES)
    return NEW_TOKENS if decode else int(prefill and name[0] != "unoptimised")


def machine(scratch: Path) -> dict[str, Any]:
    source, program = Path(__file__).with_name("limits.c"), scratch / "limits"
    subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
    read, computed = map(float, subprocess.check_output([program]).split())
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    packages = ("vllm", "torch", "transformers", "llama-cpp-python")
    return {
        "processor": next(line.partition(": ")[2] for line in lines if "model name" in line),
        "cores": len(os.sched_getaffinity(0)),
        "kernels": library.choose().isa,
        "read_gb_per_second": read,
        "gflop_per_second": computed,
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    engines = ["layer", "unoptimised", "transformers", "llama.cpp"]
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report: dict[str, Any] = {"machine": machine(Path(folder)), "results": []}
        for model in given.models:
            report["results"] += compare(model, Path(folder), given)
            given.out.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
