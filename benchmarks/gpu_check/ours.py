"""Jobs for the bundle's packages."""

from __future__ import annotations

import gc
import json
import statistics
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch

import vllm_hijack  # noqa: F401

_CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 32}
_SMALL = {"max_model_len": 128, "max_num_seqs": 4, "num_gpu_blocks_override": 64, "swap_space": 0}


def _attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        traceback.print_exc()
        return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
    finally:
        gc.collect()


def kernels(part: int, parts: int, **arguments: Any) -> dict[str, Any]:
    from support.triton_checks import CHECKS

    def run(name: str) -> dict[str, Any]:
        return {"cases": CHECKS[name](**arguments)}

    return {name: _attempt(run, name) for name in list(CHECKS)[part::parts]}


def _modes(name: str, dtype: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "eager", {"enforce_eager": True}
    yield "graphs, chunks and prefixes", {**_CHUNKS, "enable_prefix_caching": True}
    if dtype and (name, dtype) != ("gemma3_text", "float16"):  # in which Gemma 3 is refused
        yield f"graphs in {dtype}", {"dtype": dtype}


def generate(folder: str, names: list[str], dtype: str | None) -> dict[str, Any]:
    for name in names:
        model = Path(folder, name)
        runs = {mode: _attempt(_complete, model, own) for mode, own in _modes(name, dtype)}
        (model / "generated.json").write_text(json.dumps(runs))
    return {}


def _complete(model: Path, arguments: dict[str, Any]) -> dict[str, Any]:
    from vllm_hijack.runtime.bench import random_prompts

    from vllm import LLM, SamplingParams

    arguments = {"dtype": "float32", **_SMALL, **arguments}
    llm = LLM(str(model), skip_tokenizer_init=True, **arguments)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    if bool(runner.graph_runners[0]) == arguments.get("enforce_eager", False):
        raise RuntimeError("the engine is not in the mode that was asked for")
    [long] = random_prompts(1, 45, 256, seed=0)
    prompts = [{"prompt_token_ids": long[:length]} for length in (1, 45, 37)]
    settings = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
    completions = []
    for result in llm.generate(prompts, settings, use_tqdm=False):
        [output] = result.outputs
        if output.finish_reason != "length":
            raise RuntimeError(output.stop_reason)
        steps = [(list(own), [entry.logprob for entry in own.values()]) for own in output.logprobs]
        tokens = {"prompt": list(result.prompt_token_ids), "tokens": list(output.token_ids)}
        completions.append({**tokens, "logprobs": steps})
    return {"completions": completions, "dtype": arguments["dtype"]}


def _decode(
    dtype: str, folder: str, config: dict[str, Any], batches: list[int], **sizes: Any
) -> tuple[Any, dict[int, float]]:
    """An engine with random weights, and its decoded tokens a second for each batch size."""
    from vllm_hijack.runtime.bench import measure, random_prompts

    from vllm import LLM

    model, prompt_tokens = Path(folder, f"timed {config['model_type']}"), sizes["prompt_tokens"]
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    llm = LLM(
        str(model),
        dtype=dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=max(batches),
        max_num_batched_tokens=max(batches) * prompt_tokens,
        num_gpu_blocks_override=sizes["blocks"],
        swap_space=0,
    )
    rates = {}
    for batch in batches:
        runs = []
        for seed in range(sizes["rounds"] + 1):  # the first one only warms up
            prompts = random_prompts(batch, prompt_tokens, config["vocab_size"], seed)
            runs.append(measure(llm, prompts, sizes["new_tokens"])["decode_tokens_per_second"])
        rates[batch] = statistics.median(runs[1:])
    return llm, rates


def hybrid(**sizes: Any) -> dict[str, Any]:
    return {"decode": _decode(**sizes)[1]}


def dense(device: str, **sizes: Any) -> dict[str, Any]:
    llm, rates = _decode(**sizes)
    worker = llm.llm_engine.model_executor.driver_worker
    inner = worker.model_runner.model
    weights = sum(own.nbytes for own in inner.parameters())
    results = {"decode": rates, "bytes_a_token": weights - inner.model.embed_tokens.weight.nbytes}
    if device == "cuda":  # torch's allocator still holds what the largest step took
        free, total = torch.cuda.mem_get_info()
        cache = sum(own.nbytes for own in worker.gpu_cache[0])
        results["other_memory"] = total - free - weights - cache
    results["bandwidth"] = _bandwidth(device, sizes["copied_bytes"])
    attention = inner.model.layers[0].self_attn
    counts = (*rates, max(rates) * sizes["prompt_tokens"])
    return {**results, "qkv": {n: _qkv_ratio(attention, worker.gpu_cache[0][0], n) for n in counts}}


def _bandwidth(device: str, size: int) -> float:
    """Bytes a second: the GPU's nominal figure if torch knows it, or what a copy moves if more."""
    card = torch.cuda.get_device_properties(0) if device == "cuda" else None
    kilohertz, bits = (getattr(card, own, 0) for own in ("memory_clock_rate", "memory_bus_width"))
    source, target = torch.empty(2, size, dtype=torch.uint8, device=device)
    copied = 2 * size / _seconds(lambda: target.copy_(source), source)
    return max(2e3 * kilohertz * bits / 8, copied)


@torch.inference_mode()
def _qkv_ratio(attention: Any, cache: torch.Tensor, tokens: int) -> float:
    """The time of vLLM's PyTorch rotary and two writes to the cache, over that of the kernel."""
    from vllm_hijack.ops.triton.qkv import Rotary, prepare

    sizes, rotary = [attention.q_size, attention.kv_size, attention.kv_size], attention.rotary_emb
    packed = torch.randn(tokens, sum(sizes), dtype=cache.dtype, device=cache.device)
    slots = torch.arange(tokens, device=cache.device)
    positions, (keys, values) = slots % len(rotary.cos_sin_cache), cache.view(2, -1, sizes[1])

    def separate() -> None:
        query, key, value = packed.split(sizes, 1)
        keys.index_copy_(0, slots, rotary.forward_native(positions, query, key)[1])
        values.index_copy_(0, slots, value)

    def fused() -> None:
        query, key, value = packed.split(sizes, 1)
        prepare(query, key, value, cache, slots, Rotary(positions, rotary.cos_sin_cache, True))

    return _seconds(separate, cache) / _seconds(fused, cache)


def _seconds(work: Callable[[], Any], beside: torch.Tensor, repeats: int = 10) -> float:
    """On a GPU the work is timed in a graph, so that the host's part doesn't count."""

    def repeated() -> None:
        for _ in range(repeats):
            work()

    work()
    run, wait = repeated, lambda: None
    if beside.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            repeated()
        run, wait = graph.replay, torch.cuda.synchronize
    run()
    wait()
    start = time.perf_counter()
    for _ in range(3):
        run()
    wait()
    return (time.perf_counter() - start) / (3 * repeats)
