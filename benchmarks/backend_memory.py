"""Peak memory of loading a model on the Transformers backend, against the size of its weights.

    python benchmarks/backend_memory.py [model] [dtype]

It is the growth of the resident set, mapped files included, from just before the engine is made
until its first tokens. Linux only.
"""

from __future__ import annotations

import os
import sys

os.environ.update(
    VLLM_HIJACK_ROUTE="transformers", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1"
)

from resident import status

import vllm_hijack  # noqa: F401

from vllm import LLM, SamplingParams


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", dtype: str = "bfloat16") -> None:
    before = status("VmRSS")
    llm = LLM(model, dtype=dtype, skip_tokenizer_init=True, swap_space=0, max_model_len=256)
    llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=2, detokenize=False))
    peak = status("VmHWM") - before
    loaded = llm.llm_engine.model_executor.driver_worker.model_runner.model
    weights = sum(parameter.nbytes for parameter in loaded.parameters())
    print(f"| {model} | {dtype} | {weights >> 20} MiB | {peak >> 20} MiB | {peak / weights:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
