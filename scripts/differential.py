"""Send seeded random requests alone, and then in a crowd under every engine mode, and compare.

It starts its own servers on 127.0.0.1, prints each request that differs, and then exits with 1.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

import vllm_hijack  # noqa: F401
from support import differential, traffic
from support.server import KEY, serving


@asynccontextmanager
async def real_server(model: str, options: list[str]) -> AsyncIterator[Any]:
    headers = {"Authorization": f"Bearer {KEY}"}
    with tempfile.TemporaryDirectory() as folder, serving(model, folder, *options) as server:
        async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=600) as client:
            client.read_log = server.log.read_text  # type: ignore[attr-defined]
            yield client


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="that of the first round")
    parser.add_argument("--rounds", type=int, default=10, help="each has 40 requests")
    parser.add_argument("--mode", action="append", help="only this one; it may be repeated")
    parser.add_argument("--in-process", action="store_true", help="start no server: it is quicker")
    parser.add_argument("--no-guides", action="store_true", help="leave guided decoding out")
    arguments = parser.parse_args()
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if arguments.in_process else "INFO")
    connect = differential.in_process if arguments.in_process else real_server
    seeds, faults = range(arguments.seed, arguments.seed + arguments.rounds), 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OUTLINES_CACHE_DIR"] = f"{folder}/outlines"
        models = traffic.save_models(folder)
        for kind, (_, modes) in differential.MODES.items():
            if wanted := [mode for mode in modes if mode in (arguments.mode or modes)]:
                run = differential.run(
                    connect, models, kind, wanted, seeds, 40, not arguments.no_guides
                )
                for mode, found in asyncio.run(run).items():
                    print(f"{mode}: {len(found)} faults in {40 * len(seeds)} requests", flush=True)
                    for body, what in found[:5]:
                        print(f"  {what}\n    {json.dumps(body, sort_keys=True)}", flush=True)
                    faults += len(found)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
