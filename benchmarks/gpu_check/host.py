"""Jobs for the host's own packages, with nothing of vLLM's or of vllm_hijack's."""

from __future__ import annotations

import json
import platform
import statistics
import sys
import time
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .plan import MODELS, NEWER, TINY


def machine() -> dict[str, Any]:
    found: dict[str, Any] = {name: version(name) for name in ("torch", "transformers", "numpy")}
    known = import_module("transformers").CONFIG_MAPPING
    # For an older Python, the bundle holds transformers 4.
    found["lacks"] = [own for own in NEWER if own not in known or sys.version_info < (3, 11)]
    found["triton"] = import_module("triton").__version__  # its package has several names
    found["python"] = platform.python_version()
    if not torch.cuda.is_available():
        return {**found, "device": "cpu", "name": "Triton's interpreter", "dtype": "float16"}
    dtype = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"
    return {**found, "device": "cuda", "name": torch.cuda.get_device_name(), "dtype": dtype}


@torch.no_grad()
def save_models(folder: str, names: list[str]) -> dict[str, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    for name in names:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **TINY, **MODELS[name]))
        # With transformers' small weights, unit norms and zero biases, wrong attention would pass.
        for parameter in model.parameters():
            parameter.add_(0.07 * torch.randn_like(parameter))
        model.save_pretrained(Path(folder, name))
    return {}


@torch.no_grad()
def judge(folder: str) -> dict[str, Any]:
    """By model and mode: each step's largest error in a log-probability, or why there is none."""
    from transformers import AutoModelForCausalLM

    judged: dict[str, Any] = {}
    for file in sorted(Path(folder).glob("*/generated.json")):
        model = AutoModelForCausalLM.from_pretrained(file.parent, attn_implementation="eager")
        for mode, run in json.loads(file.read_text()).items():
            errors = []
            for own in run.pop("completions", ()):
                logits = model(torch.tensor([own["prompt"] + own["tokens"][:-1]])).logits[0]
                rows = logits[len(own["prompt"]) - 1 :].log_softmax(-1)
                for row, (tokens, values) in zip(rows, own["logprobs"]):
                    errors.append((row[tokens] - torch.tensor(values)).abs().max().item())
            has_experts = "num_experts_per_tok" in MODELS[file.parent.name]
            judged[f"{file.parent.name}, {mode}"] = {**run, "errors": errors, "routes": has_experts}
    return judged


def decode(
    device: str, dtype: str, config: dict[str, Any], batches: list[int], **sizes: Any
) -> dict[str, Any]:
    """Decoded tokens a second by `generate`, as it comes, for each batch size."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        settings = AutoConfig.for_model(**config)
        model = AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype)).eval()

    def seconds(prompts: torch.Tensor, count: int) -> float:
        start, lengths = time.perf_counter(), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths).cpu()
        return time.perf_counter() - start

    rates, new = {}, sizes["new_tokens"]
    for batch in batches:
        shape = batch, sizes["prompt_tokens"]
        timed = partial(seconds, torch.randint(3, config["vocab_size"], shape, device=device))
        timed(new)  # some of torch's attention kernels are planned anew for each length
        decode = statistics.median(timed(new) - timed(1) for _ in range(sizes["rounds"]))
        rates[batch] = batch * (new - 1) / decode
    return {"decode": rates}
