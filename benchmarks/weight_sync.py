"""Time a full sync of weights against a plain copy of the same tensors, and watch its memory.

    python benchmarks/weight_sync.py

The weights are random, in bfloat16. Rounds alternate between the copy and the syncs, so that noise
falls on all of them. Run it on an idle machine. Linux only.
"""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
from resident import status
from transformers import AutoConfig, AutoModelForCausalLM

import vllm_hijack  # noqa: F401

from vllm import LLM, SamplingParams

_COMMON = {"vocab_size": 151_936, "tie_word_embeddings": True}
_QWEN3 = {"hidden_size": 1024, "head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8}
_QWEN2 = {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "Qwen2.5-0.5B, vLLM's class": (
        "qwen2",
        {**_QWEN2, "intermediate_size": 4864, "num_hidden_layers": 24},
    ),
    "Qwen3-0.6B, native": ("qwen3", {**_QWEN3, "intermediate_size": 3072, "num_hidden_layers": 28}),
    "Qwen3-MoE, backend": (
        "qwen3_moe",
        {**_QWEN3, "num_experts": 32, "moe_intermediate_size": 768, "num_hidden_layers": 8},
    ),
}
ROUNDS, SYNCS, MIB = 11, 50, 1 << 20


def measure(model_type: str, sizes: dict[str, int]) -> list[Any]:
    config = AutoConfig.for_model(model_type, **_COMMON, **sizes)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    state = {
        name: torch.full(own.shape, 0.01, dtype=torch.bfloat16) for name, own in shapes.items()
    }
    copies = {name: own.clone() for name, own in state.items()}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        bare = {"load_format": "dummy", "skip_tokenizer_init": True, "swap_space": 0}
        llm = LLM(folder, dtype="bfloat16", max_model_len=256, enable_prefix_caching=True, **bare)
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model

    def generate() -> None:
        settings = SamplingParams(max_tokens=2, detokenize=False)
        llm.generate({"prompt_token_ids": list(range(40))}, settings, use_tqdm=False)

    def copy() -> None:
        for name, tensor in state.items():
            copies[name].copy_(tensor)

    def whole() -> None:
        model.load_weights(state.items())

    def one_by_one() -> None:
        for pair in state.items():
            model.load_weights([pair])

    generate()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = status("VmRSS")
    first = timeit.timeit(whole, number=1)
    rounds = [
        [timeit.timeit(f, number=1) for f in (copy, whole, one_by_one)] for _ in range(ROUNDS)
    ]
    peak = status("VmHWM") - before
    plain, *synced = map(statistics.median, zip(*rounds))

    held = []
    for _ in range(2):  # the first half settles the allocators
        for _ in range(SYNCS):
            whole()
            generate()
        gc.collect()
        held.append((status("VmRSS"), len(gc.get_objects())))
    return [
        len(state),
        f"{plain * 1000:.0f} ms",
        *(f"{seconds / plain:.2f}" for seconds in (*synced, first)),
        f"{peak / MIB:.0f} of {max(own.nbytes for own in state.values()) / MIB:.0f} MiB",
        f"{(held[1][0] - held[0][0]) / MIB:.1f} MiB, {held[1][1] - held[0][1]} objects",
    ]


def main() -> None:
    print("| Shape and route | Tensors | Copy | Whole | One by one | First | Peak | 50 syncs |")
    print("|---" * 8 + "|")
    for name, model in MODELS.items():
        os.environ["VLLM_HIJACK_ROUTE"] = "transformers" if name.endswith("backend") else "auto"
        print("| " + " | ".join(map(str, [name, *measure(*model)])) + " |", flush=True)


if __name__ == "__main__":
    main()
