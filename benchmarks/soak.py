"""Soak the OpenAI server on 127.0.0.1 with good, malformed and abandoned requests.

It starts the server itself, with few cache blocks and two random adapters, and exits with 1 unless
every check holds.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
from collections import Counter
from typing import Any

import aiohttp
import psutil
from local_server import SMOLLM, memory_mib, serving

PATIENCE = aiohttp.ClientTimeout(total=600)
GROWTH_MIB = 128
OPTIONS = "--dtype float32 --max-model-len 512 --num-gpu-blocks-override 64 --swap-space 0.25"
MALFORMED: list[dict[str, Any]] = [
    {"prompt": [-1]},
    {"prompt": [10**7]},
    {"prompt": ""},
    {"n": 10**5, "temperature": 1},
    {"stop_token_ids": [10**7], "min_tokens": 2},
    {"logprobs": "many"},
    {"temperature": float("nan")},
    {"max_tokens": 10**9},
    {"guided_regex": "a", "guided_choice": ["a"]},
    {"model": "rank32"},
]
SETTINGS: list[dict[str, Any]] = [
    {},
    {"echo": True, "logprobs": 1},
    {"echo": True, "logprobs": 3, "max_tokens": 0},
    {"repetition_penalty": 1.5},
    {"temperature": 1, "seed": 1, "top_p": 0.9},
    {"temperature": 1, "seed": 2, "n": 3},
    {"logit_bias": {"30": 5}, "stop": ["."]},
]
FAULTS = ("5xx", "hung or cut off", "different answers", "malformed but accepted")


def save_adapters(model: str, folder: str) -> list[str]:
    """As `--lora-modules` takes them. The last has too high a rank."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    ranks = {"a": 4, "b": 8, "rank32": 32}
    for name, rank in ranks.items():
        config = LoraConfig(r=rank, lora_alpha=2, init_lora_weights=False)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
        adapted.save_pretrained(f"{folder}/{name}")
    return [f"{name}={folder}/{name}" for name in ranks]


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process) -> None:
        self.session, self.server, self.seen = session, server, Counter(dict.fromkeys(FAULTS, 0))
        self.alone: list[tuple[dict[str, Any], dict[int, str]]] = []

    def post(self, **fields: Any) -> Any:
        body = {"model": "m", "prompt": "a", "temperature": 0, "max_tokens": 16, **fields}
        return self.session.post("/v1/completions", json=body)

    async def answer(self, fields: dict[str, Any], stream: bool = False) -> dict[int, str]:
        """The text of each choice."""
        async with self.post(**fields, stream=stream) as reply:
            self.seen[f"{reply.status // 100}xx"] += 1
            text, texts = await reply.text(), dict[int, str]()
        for event in re.findall(r"^data: (\{.*)$", text, re.M) if stream else [text]:
            for choice in json.loads(event).get("choices", ()) if reply.ok else ():
                texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        return texts

    async def one(self, number: int) -> None:
        chance = random.Random(number)
        fields, expected = chance.choice(self.alone)
        if number % 10 == 0:
            async with self.post(**MALFORMED[number // 10 % len(MALFORMED)]) as reply:
                self.seen[f"{reply.status // 100}xx"] += 1
                self.seen["malformed but accepted"] += reply.ok
        elif number % 10 == 5:
            endless = {"stream": True, "max_tokens": 200, "ignore_eos": True}
            async with self.post(**{**fields, **endless}) as reply:
                self.seen[f"{reply.status // 100}xx"] += 1
                await reply.content.readline()
                reply.close()
                self.seen["dropped"] += 1
        else:
            answer = await self.answer(fields, stream=chance.random() < 0.5)
            self.seen["different answers"] += not answer or answer != expected

    async def crowd(self, numbers: range, clients: int) -> float:
        """Send these requests, and return the server's memory afterwards, in MiB."""
        left = iter(numbers)

        async def client() -> None:
            for number in left:
                try:
                    await self.one(number)
                except (asyncio.TimeoutError, aiohttp.ClientError):
                    self.seen["hung or cut off"] += 1
                    return

        await asyncio.gather(*(client() for _ in range(clients)))
        return memory_mib(self.server)

    async def metric(self, name: str) -> float:
        async with self.session.get("/metrics") as reply:
            return max(map(float, re.findall(rf"^vllm:{name}\S* (\S+)$", await reply.text(), re.M)))


async def soak(url: str, server: psutil.Process, requests: int, clients: int) -> bool:
    async with aiohttp.ClientSession(url, timeout=PATIENCE) as session:
        run = Soak(session, server)
        for count in range(1, 43):
            prompt = " ".join(str(n * count) for n in range(count // 2 + 1))
            fields = {
                **SETTINGS[count % len(SETTINGS)],
                "model": "mab"[count % 3],
                "prompt": prompt,
            }
            run.alone.append((fields, await run.answer(fields)))
        del run.seen["2xx"]
        bounds = [requests * quarter // 4 for quarter in range(5)]
        memory = [await run.crowd(range(*pair), clients) for pair in zip(bounds, bounds[1:])]
        await asyncio.sleep(12)  # an idle engine reports every ten seconds
        in_use = await run.metric("gpu_cache_usage_perc")
        report = {
            **run.seen,
            "preemptions": await run.metric("num_preemptions_total"),
            "cache in use": in_use,
            "MiB after each quarter": list(map(round, memory)),
        }
    print(json.dumps(report, indent=2))
    flat = memory[-1] - memory[0] < GROWTH_MIB
    return not any(run.seen[fault] for fault in FAULTS) and in_use == 0 and flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters = ["--enable-lora", "--lora-modules", *save_adapters(arguments.model, folder)]
        with serving(arguments.model, *OPTIONS.split(), *adapters) as (url, server):
            return int(not asyncio.run(soak(url, server, arguments.requests, arguments.clients)))


if __name__ == "__main__":
    sys.exit(main())
