"""Embed 1,000 sentences of mixed length, with vllm_hijack and with sentence-transformers.

    python benchmarks/embedding.py --judge PYTHON

PYTHON has sentence-transformers. Each side runs in a process of its own, turn about, with its
default settings and every core. Tokenizing is timed, and loading is not.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
QUIET = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": "127.0.0.1"}


def sentences(count: int) -> list[str]:
    """Passages of the project's docs, of 3 to 200 words. Half of them have under 20."""
    docs = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    words = [word for file in docs for word in file.read_text().split() if word.isalpha()]
    chance = random.Random(0)
    lengths = (min(max(int(chance.lognormvariate(3, 0.9)), 3), 200) for _ in range(count))
    return [" ".join(words[chance.randrange(len(words) - n) :][:n]) for n in lengths]


def ours(model: str) -> Callable[[list[str]], Any]:
    import vllm_hijack  # noqa: F401

    from vllm import LLM

    llm = LLM(model)
    return lambda texts: [own.outputs.embedding for own in llm.embed(texts, use_tqdm=False)]


def theirs(model: str) -> Callable[[list[str]], Any]:
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(model)
    return lambda texts: embedder.encode(texts).tolist()


def measure(side: str, model: str) -> None:
    embed, texts = {"ours": ours, "theirs": theirs}[side](model), sentences(1000)
    embed(texts[:50])
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        vectors = embed(texts)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "vectors": vectors}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", choices=("ours", "theirs"), help=argparse.SUPPRESS)
    parser.add_argument("models", nargs="*", default=MODELS)
    given = parser.parse_args()
    if given.side:
        return measure(given.side, given.models[0])
    for model in given.models:
        seconds: dict[str, list[float]] = {"ours": [], "theirs": []}
        vectors = {}
        for side, python in [("ours", sys.executable), ("theirs", given.judge)] * given.rounds:
            command, env = [python, __file__, "--side", side, model], {**os.environ, **QUIET}
            said = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
            result = json.loads(said.stdout.splitlines()[-1])
            seconds[side] += result["seconds"]
            vectors[side] = [number for vector in result["vectors"] for number in vector]
        us, them = map(statistics.median, seconds.values())
        error = max(abs(a - b) for a, b in zip(*vectors.values()))
        print(f"{model}: {us:.2f} s against {them:.2f} s, {them / us:.2f} times; error {error:.0e}")


if __name__ == "__main__":
    main()
