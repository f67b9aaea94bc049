"""Perplexity and memory of a model in 16 bits and quantised, each in a process of its own.

Usage: quantised.py FILES, where FILES is the folder that benchmarks/peers/compare.py takes.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from resident import status

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def measure(model: str, options: dict[str, Any], prompts: list[list[int]]) -> list[float]:
    """The growth of the resident set after a first token and at its peak, and the perplexity."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
    import vllm_hijack  # noqa: F401

    from vllm import LLM, SamplingParams

    def start(name: str, **own: Any) -> Any:
        sizes = {"max_model_len": LENGTH + 1, "num_gpu_blocks_override": 64, "swap_space": 0}
        llm = LLM(name, skip_tokenizer_init=True, **sizes, **own)
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=2), use_tqdm=False)
        return llm

    # What any engine takes is counted out by a first one, which stays.
    first = start(MODEL, quantization="int4")
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    llm = start(model, **options)
    grown = [(status(key) - before) / 2**20 for key in ("VmRSS", "VmHWM")]
    inputs, scored = [{"prompt_token_ids": own} for own in prompts], []
    for result in llm.generate(
        inputs, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
    ):
        pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:])
        scored += [step[token].logprob for token, step in pairs]
    del first
    return [*grown, math.exp(-sum(scored) / len(scored))]


def main(files: Path) -> None:
    from transformers import AutoTokenizer

    # Python's own help. to_gptq.py calibrates on the other half of it.
    texts = [topics[name] for name in sorted(topics)[1::2]]
    prompts = AutoTokenizer.from_pretrained(MODEL)(texts, truncation=True, max_length=LENGTH)
    print(sum(map(len, prompts.input_ids)), "tokens\n")
    stored = {own.stem: own for own in (files / "gptq", *sorted(files.glob("Q*.gguf")))}
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "bfloat16": (MODEL, {}),
        "gptq, in float32": (str(stored["gptq"]), {"dtype": "float32"}),
        **{name: (str(path), {}) for name, path in stored.items()},
        **{f"{own}, at load": (MODEL, {"quantization": own}) for own in ("int4", "int8", "fp8")},
    }
    print(
        "| Weights | Perplexity | File, MiB | Resident, MiB | At the peak, MiB |\n"
        + "|---" * 5
        + "|"
    )
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            *grown, perplexity = process.submit(measure, *case, prompts.input_ids).result()
        size = 0.0
        if path := stored.get(name):
            size = (
                sum(own.stat().st_size for own in [*path.glob("*.safetensors")] or [path]) / 2**20
            )
        cells = (f"{own:.0f}" + (f" ({own / size:.2f})" if size else "") for own in grown)
        print(
            f"| {name} | {perplexity:.2f} | {round(size) or ''} | {' | '.join(cells)} |", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
