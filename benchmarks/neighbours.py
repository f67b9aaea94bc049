"""Time `/health` and a small request while the server works on one heavy request after another.

It starts the server itself, and exits with 1 if a target is missed. Further arguments go to it.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Callable

import requests
from local_server import memory_mib, save_tiny_model, serving

VOCABULARY, HEALTH_SECONDS = 49152, 2
SMALL = {"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
Body = dict[str, Any]


def ids(count: int) -> list[int]:
    return random.Random(count).choices(range(20, VOCABULARY), k=count)


def heavy_requests(context: int) -> Iterator[tuple[str, str, Body]]:
    """At or near each limit, and past it. Made one at a time, since some are large."""
    megabyte, bias = "lorem ipsum " * 87_000, {str(token): 1 for token in range(VOCABULARY)}
    costly = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}
    for length in (n for n in (8000, 80_000) if n < context):
        yield (
            f"echo, {length} tokens",
            COMPLETIONS,
            {"prompt": ids(length), "echo": True, "logprobs": 1, "max_tokens": 1},
        )
    yield (
        "echo, 8000 tokens, logprobs=20",
        COMPLETIONS,
        {"prompt": ids(8000), "echo": True, "logprobs": 20},
    )
    if context > 49_000:
        longest = {"prompt": ids(49_000), "echo": True, "logprobs": 20}
        yield "echo, a million logprobs", COMPLETIONS, longest
    yield (
        "20 prompts of 1 MB",
        COMPLETIONS,
        {"prompt": [megabyte] * 20, "truncate_prompt_tokens": 100},
    )
    yield "16,384 prompts", COMPLETIONS, {"prompt": ["a"] * 16384, "max_tokens": 2}
    yield "16,384 prompts of 250 ids", COMPLETIONS, {"prompt": [ids(250)] * 16384, "max_tokens": 1}
    yield "whole logit_bias, n=16", COMPLETIONS, {"logit_bias": bias, "n": 16, "temperature": 1}
    stops = [f"{number:064}" for number in range(1024)]
    yield "1,024 stops, 512 prompts", COMPLETIONS, {"prompt": ["a"] * 512, "stop": stops}
    yield "n=256", COMPLETIONS, {"n": 256, "temperature": 1, "max_tokens": 64}
    yield "n=256 after 8000 tokens", COMPLETIONS, {"prompt": ids(8000), "n": 256, "temperature": 1}
    everything = {**costly, "n": 256, "logprobs": 20, "logit_bias": bias, "stop": stops}
    yield "n=256 with every setting", COMPLETIONS, everything
    yield (
        "n=64, a million logprobs",
        COMPLETIONS,
        {"n": 64, "temperature": 1, "logprobs": 20, "max_tokens": 780},
    )
    yield "json_object", COMPLETIONS, {"response_format": {"type": "json_object"}, "max_tokens": 24}
    yield "a regex that explodes", COMPLETIONS, {"guided_regex": "(a|b)*a(a|b){30}"}
    turns = [{"role": "user", "content": "Hello"}] * 16384
    yield "16,384 messages", CHAT, {"messages": turns, "truncate_prompt_tokens": 100}
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    yield "an endless chat_template", CHAT, {"messages": turns[:1], "chat_template": loops}
    yield "4 million ids to detokenize", "/detokenize", {"tokens": ids(4_000_000)}
    yield "127 MiB of text", COMPLETIONS, {"prompt": "a" * (127 << 20)}
    yield "60 million ids", COMPLETIONS, {"prompt": [1] * 60_000_000}
    yield "16,384 malformed messages", CHAT, {"messages": [{"role": 1, "content": 2}] * 16384}


def post(url: str, data: bytes, timeout: float | None = None) -> int:
    headers = {"Content-Type": "application/json"}
    return requests.post(url, data=data, headers=headers, timeout=timeout).status_code


def encoded(route: str, body: Body) -> bytes:
    usual = {**SMALL, "ignore_eos": "response_format" not in body} if route == COMPLETIONS else {}
    usual = {"max_tokens": 16} if route == CHAT else usual
    return json.dumps({"model": "m", **usual, **body}, separators=(",", ":")).encode()


def timed(call: Callable[[], int]) -> float:
    start = time.perf_counter()
    if (status := call()) != 200:
        raise RuntimeError(f"A bystander got a {status}")
    return time.perf_counter() - start


def most(measure: Callable[[], float], done: threading.Event) -> float:
    found = [measure()]
    while not done.wait(0.1):
        found.append(measure())
    return max(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="the default is a tiny random one")
    parser.add_argument("--only", default="", help="a regex for the names of the requests to run")
    parser.add_argument("--patience", type=float, default=150, help="seconds until a client leaves")
    arguments, options = parser.parse_known_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or save_tiny_model(folder, 81920)
        with serving(model, *options) as (url, server), ThreadPoolExecutor() as pool:
            watches = [
                lambda: timed(lambda: requests.get(f"{url}/health").status_code),
                lambda: timed(lambda: post(url + COMPLETIONS, encoded(COMPLETIONS, {}))),
                lambda: memory_mib(server),
            ]
            alone = statistics.median(watches[1]() for _ in range(9))
            print(f"The small request takes {alone:.2f} s alone, and may take {1 + 3 * alone:.2f}.")
            print("| Heavy request | Status | Seconds | /health | Small request | MiB more |")
            context = requests.get(f"{url}/v1/models").json()["data"][0]["max_model_len"]
            for name, route, body in heavy_requests(context):
                if not re.search(arguments.only, name):
                    continue
                data, idle, done, status = (
                    encoded(route, body),
                    memory_mib(server),
                    threading.Event(),
                    0,
                )
                watching = [pool.submit(most, watch, done) for watch in watches]
                start = time.perf_counter()
                with suppress(requests.Timeout):
                    status = post(url + route, data, arguments.patience)
                seconds = time.perf_counter() - start
                done.set()
                health, small, memory = (watch.result() for watch in watching)
                miss = health >= HEALTH_SECONDS or small >= 1 + 3 * alone or status >= 500
                missed |= miss
                figures = f"{seconds:.0f} | {health:.2f} | {small:.2f} | {memory - idle:.0f}"
                print(f"| {name} | {status or 'left'} | {figures} |{' missed' * miss}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
