"""Eight questions about pictures at once to SmolVLM, with vllm_hijack and with transformers.

    python benchmarks/pictures.py [CASE ...]

Each side runs in a process of its own, in float32 and with every core, and writes 64 tokens for
each question. Ours is timed through the server, from the PNG files on. transformers is timed both
ways: with the questions in one batch, and one after another.
"""

from __future__ import annotations

import argparse
import base64
import io
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
from local_server import serving
from PIL import Image, ImageDraw

MODEL, COUNT, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 64
#: How many different pictures there are, and the processor's settings.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "tiles": (COUNT, {}),
    "whole": (COUNT, {"do_image_splitting": False}),
    "shared": (1, {}),
}
_ASKS = ("Describe it", "What is in it?", "List the colours", "Count the shapes")


def picture(seed: str) -> Image.Image:
    chance, image = random.Random(seed), Image.new("RGB", (640, 480), "white")
    for _ in range(6):
        x, y, side = chance.randrange(500), chance.randrange(340), chance.randrange(40, 140)
        colour = chance.choice(("red", "green", "blue", "orange", "black"))
        ImageDraw.Draw(image).ellipse((x, y, x + side, y + side), fill=colour)
    return image


def questions(case: str) -> list[tuple[Image.Image, str]]:
    return [
        (picture(f"{case} {n % CASES[case][0]}"), f"{_ASKS[n % len(_ASKS)]} (question {n}).")
        for n in range(COUNT)
    ]


def ours(url: str, asked: list[tuple[Image.Image, str]], settings: Any) -> tuple[float, list[str]]:
    def body(image: Image.Image, text: str) -> dict[str, Any]:
        image.save(file := io.BytesIO(), "PNG")
        data = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": data}}, {"type": "text", "text": text}]
        return {
            **{"model": "m", "messages": [{"role": "user", "content": parts}], "temperature": 0},
            **{"max_tokens": TOKENS, "min_tokens": TOKENS, "mm_processor_kwargs": settings},
        }

    def ask(body: dict[str, Any]) -> str:
        reply = requests.post(f"{url}/v1/chat/completions", json=body, timeout=3600)
        return reply.json()["choices"][0]["message"]["content"]

    bodies, start = [body(*own) for own in asked], time.perf_counter()
    with ThreadPoolExecutor(COUNT) as pool:
        answers = list(pool.map(ask, bodies))
    return time.perf_counter() - start, answers


def theirs(case: str) -> None:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(MODEL).float()

    def answer(asked: list[tuple[Image.Image, str]], settings: Any) -> list[str]:
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
            for _, text in asked
        ]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        given = {"images": [[image] for image, _ in asked], "images_kwargs": dict(settings)}
        inputs = processor(text=texts, **given, padding=True, return_tensors="pt")
        ids = model.generate(
            **inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
        )
        return processor.batch_decode(ids[:, -TOKENS:], skip_special_tokens=True)

    answer([(picture("warm"), "Hi")], CASES["whole"][1])
    asked, seconds = questions(case), []
    for batches in ([asked], [[own] for own in asked]):
        start = time.perf_counter()
        answers = [own for batch in batches for own in answer(batch, CASES[case][1])]
        seconds.append(time.perf_counter() - start)
    print(json.dumps([seconds, answers]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--theirs", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.theirs:
        return theirs(given.cases[0])
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with serving(MODEL, "--dtype", "float32", "--swap-space", "0") as (url, _):
        ours(url, [(picture("warm"), "Hi")], CASES["whole"][1])
        results = {case: ours(url, questions(case), CASES[case][1]) for case in given.cases}
    for case, (us, answers) in results.items():
        said = subprocess.check_output([sys.executable, __file__, "--theirs", case], text=True)
        (batched, in_turn), wanted = json.loads(said.splitlines()[-1])
        same = sum(a.strip() == b.strip() for a, b in zip(answers, wanted))
        print(
            f"{case}: {us:.1f} s, against {batched:.1f} s in a batch ({batched / us:.2f} times) "
            f"and {in_turn:.1f} s in turn ({in_turn / us:.2f} times); {same} answers alike",
            flush=True,
        )


if __name__ == "__main__":
    main()
