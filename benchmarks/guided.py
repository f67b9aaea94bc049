"""Measure what a JSON schema costs a server: the time to the first token, and the rate of decoding.

    python benchmarks/guided.py [more of vllm serve's arguments]

Each guided request has a schema that the server has not seen. Rounds alternate between guided and
unguided requests, so that noise falls on both. Run it on an idle machine.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import statistics
import sys
import time
from typing import Any

import httpx
from local_server import SMOLLM, serving

ROUNDS, SEQUENCES, TOKENS = 5, 16, 128
_NUMBERS = itertools.count()


def new_format() -> dict[str, Any]:
    """A list of people, too long to end within the tokens."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer"},
        "role": {"enum": ["author", "editor", f"reader {next(_NUMBERS)}"]},
        "about": {"type": "string"},
        "topics": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    person = {"type": "object", "properties": fields, "required": [*fields]}
    people = {"people": {"type": "array", "items": person, "minItems": 8}}
    schema = {"type": "object", "properties": people, "required": ["people"]}
    return {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}


async def stream(client: httpx.AsyncClient, guided: bool, tokens: int) -> list[float]:
    """When each token came, in seconds from the request."""
    messages = [{"role": "user", "content": f"List {next(_NUMBERS) % 7 + 8} writers, as JSON."}]
    body = {"model": "m", "messages": messages, "max_tokens": tokens, "stream": True}
    body.update({"response_format": new_format()} if guided else {}, ignore_eos=True, seed=0)
    start, times = time.perf_counter(), []
    async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        reply.raise_for_status()
        async for line in reply.aiter_lines():
            if (
                line.startswith("data: {")
                and "role" not in json.loads(line[6:])["choices"][0]["delta"]
            ):
                times.append(time.perf_counter() - start)
    return times


async def rate(client: httpx.AsyncClient, guided: bool) -> float:
    """Tokens a second, from when every sequence has begun until the first has ended."""
    each = await asyncio.gather(*(stream(client, guided, TOKENS) for _ in range(SEQUENCES)))
    begin, end = max(times[0] for times in each), min(times[-1] for times in each)
    return sum(begin < own <= end for times in each for own in times) / (end - begin)


async def measure(url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600) as client:
        await stream(client, False, 2)
        very_first, *_ = await stream(client, True, 2)
        firsts = [[(await stream(client, g, 2))[0] for g in (False, True)] for _ in range(ROUNDS)]
        rates = [[await rate(client, guided) for guided in (False, True)] for _ in range(ROUNDS)]
    plain, guided = map(statistics.median, zip(*firsts))
    print(f"First token: {plain:.3f} s unguided, and {guided:.3f} s guided")
    print(f"First token of the server's first guided request: {very_first:.3f} s")
    plain, guided = map(statistics.median, zip(*rates))
    print(
        f"{SEQUENCES} sequences: {plain:.0f} and {guided:.0f} tokens a second, {guided / plain:.0%}"
    )


if __name__ == "__main__":
    with serving(SMOLLM, "--max-model-len", "1024", *sys.argv[1:]) as (address, _):
        asyncio.run(measure(address))
