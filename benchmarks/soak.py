"""Soak the OpenAI server on 127.0.0.1 with good, malformed and abandoned requests.

It starts the server itself, stops by itself, and exits with 1 unless every check holds.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from typing import Any

import aiohttp
import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = aiohttp.ClientTimeout(total=300)
GROWTH_MIB = 64
MALFORMED: list[dict[str, Any]] = [
    {"prompt": [-1]},
    {"prompt": [10**7]},
    {"prompt": ""},
    {"n": 10**4, "temperature": 1},
    {"stop_token_ids": [10**7], "min_tokens": 2},
    {"logprobs": "many"},
    {"temperature": float("nan")},
    {"max_tokens": 10**9},
    {"guided_regex": "a", "guided_choice": ["a"]},
]


def save_tiny_model(folder: str) -> str:
    """Random weights with a real tokenizer: the soak is of the server, not of the arithmetic."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(len(tokenizer), num_hidden_layers=2, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process) -> None:
        self.session, self.server, self.seen = session, server, Counter[str]()
        self.alone: dict[str, str] = {}

    def post(self, **fields: Any) -> Any:
        body = {"model": "m", "prompt": "a", "temperature": 0, "max_tokens": 8, **fields}
        return self.session.post("/v1/completions", json=body)

    async def answer(self, prompt: str) -> str:
        async with self.post(prompt=prompt) as reply:
            self.seen[f"{reply.status // 100}xx"] += 1
            return (await reply.json())["choices"][0]["text"] if reply.ok else ""

    async def one(self, number: int) -> None:
        prompt = random.Random(number).choice(list(self.alone))
        if number % 10 == 0:
            async with self.post(**MALFORMED[number // 10 % len(MALFORMED)]) as reply:
                self.seen[f"{reply.status // 100}xx"] += 1
                self.seen["malformed but accepted"] += reply.ok
        elif number % 10 == 5:
            async with self.post(
                prompt=prompt, stream=True, max_tokens=400, ignore_eos=True
            ) as reply:
                self.seen[f"{reply.status // 100}xx"] += 1
                await reply.content.readline()
                reply.close()
                self.seen["dropped"] += 1
        else:
            self.seen["different answers"] += 0
            if await self.answer(prompt) != self.alone[prompt]:
                self.seen["different answers"] += 1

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
        family = (self.server, *self.server.children(recursive=True))
        return sum(process.memory_info().rss for process in family) / 2**20

    async def cache_in_use(self) -> float:
        await asyncio.sleep(12)  # an idle engine reports every ten seconds
        async with self.session.get("/metrics") as reply:
            shares = re.findall(r"^vllm:gpu_cache_usage_perc\S* (\S+)$", await reply.text(), re.M)
        return max(map(float, shares))


async def soak(url: str, server: psutil.Process, requests: int, clients: int) -> bool:
    async with aiohttp.ClientSession(url, timeout=PATIENCE) as session:
        run = Soak(session, server)
        for count in range(1, 41):
            prompt = " ".join(str(n * count) for n in range(count))
            run.alone[prompt] = await run.answer(prompt)
        run.seen.clear()
        bounds = [requests * quarter // 4 for quarter in range(5)]
        memory = [await run.crowd(range(*pair), clients) for pair in zip(bounds, bounds[1:])]
        in_use = await run.cache_in_use()
    report = {
        **run.seen,
        "cache in use": in_use,
        "MiB after each quarter": list(map(round, memory)),
    }
    print(json.dumps(report, indent=2))
    faults = ("5xx", "hung or cut off", "different answers", "malformed but accepted")
    flat = memory[-1] - memory[0] < GROWTH_MIB
    return not any(run.seen[fault] for fault in faults) and in_use == 0 and flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="the default is a tiny random one")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        options = f"--host 127.0.0.1 --port {port} --served-model-name m --dtype float32"
        model = arguments.model or save_tiny_model(folder)
        command = [sys.executable, "-m", "vllm_hijack", "serve", model, *options.split()]
        env = {**os.environ, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        server = subprocess.Popen([*command, "--swap-space", "0"], env=env, stdout=log, stderr=log)
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if server.poll() is not None or not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.5)
            url, process = f"http://127.0.0.1:{port}", psutil.Process(server.pid)
            return int(not asyncio.run(soak(url, process, arguments.requests, arguments.clients)))
        finally:
            server.terminate()
            server.wait(60)


if __name__ == "__main__":
    sys.exit(main())
