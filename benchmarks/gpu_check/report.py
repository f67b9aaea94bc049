"""What passes, and the report's text."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

from .plan import LAYERS

#: Of a log-probability, against transformers' in float32.
_LIMITS = {"float32": 2e-3, "float16": 0.06, "bfloat16": 0.25}
Row = tuple[str, str, bool]


def _kernels(parts: list[dict[str, Any]]) -> Iterator[Row]:
    for part in parts:
        for name, own in ({"some kernels": part} if "error" in part else part).items():
            yield name, own.get("error") or f"{own['cases']} cases", "error" not in own


def _models(parts: list[dict[str, Any]]) -> Iterator[Row]:
    for part in parts:
        for name, own in ({"some models": part} if "error" in part else part).items():
            if "error" in own:
                yield name, own["error"], False
                continue
            # In 16 bits, rounding may send a token to another expert.
            typical = own["routes"] and own["dtype"] != "float32"
            error = (statistics.median if typical else max)(own["errors"])
            limit, finite = _LIMITS[own["dtype"]], all(map(math.isfinite, own["errors"]))
            yield name, f"off by {error:.1e}, where {limit} is allowed", finite and error < limit


def _at_least(name: str, value: float, least: float) -> Row:
    return name, f"{value:.2f}, for a target of {least}", value >= least


def _decodes(title: str, ours: dict[str, Any], host: dict[str, Any]) -> Iterator[Row]:
    for (batch, rate), least in zip(ours["decode"].items(), (2, 3)):
        name = f"{title} of {batch}, at {rate:.0f} tokens/s, over transformers'"
        yield _at_least(name, rate / host["decode"][batch], least)


def _dense(ours: dict[str, Any], host: dict[str, Any]) -> Iterator[Row]:
    share = ours["decode"]["1"] * ours["bytes_a_token"] / ours["bandwidth"]
    yield _at_least(f"Decode of 1, as a share of {ours['bandwidth'] / 1e9:.0f} GB/s", share, 0.6)
    yield from _decodes("Decode", ours, host)
    for tokens, ratio in ours["qkv"].items():
        yield _at_least(f"Packed qkv in a step of {tokens}, over separate ops", ratio, 2)
    if "other_memory" in ours:
        gib = ours["other_memory"] / 2**30
        yield "Memory outside weights and cache", f"{gib:.2f} GiB, for a limit of 4", gib < 4


_TARGETS: dict[str, Callable[..., Iterator[Row]]] = {
    "dense": _dense,
    "hybrid": partial(_decodes, "Qwen3.5's decode"),
}


def _table(title: str, rows: list[Row], words: tuple[str, str]) -> str:
    lines = [f"| {name} | {said.replace('|', '/')} | {words[good]} |" for name, said, good in rows]
    return "\n".join([f"| {title} | Result | |", "|---|---|---|", *lines])


def tested(results: dict[str, Any]) -> tuple[list[Row], list[Row]]:
    return list(_kernels(results["kernels"])), list(_models(results["models"]))


def write(results: dict[str, Any]) -> tuple[str, bool]:
    """The text, and whether all ran and was right. A missed speed target is only reported."""
    kernels, models = tested(results)
    shapes = {shape: results[shape] for shape in _TARGETS if shape in results}
    broken = [
        (f"{side}, {shape}", own["error"], False)
        for shape, sides in shapes.items()
        for side, own in sides.items()
        if "error" in own
    ]
    passed = bool(models) and all(good for _, _, good in (*kernels, *models, *broken))
    notes = [
        "On {name}, with Python {python}, torch {torch}, Triton {triton}, numpy {numpy} and "
        "transformers {transformers}.".format(**results["machine"]),
        f"It took {results['seconds']} s.",
    ]
    if results["machine"]["device"] != "cuda":
        notes.append("With no GPU, a step is padded as for a graph, but no graph is captured.")
    if lacks := results["machine"]["lacks"]:
        notes.append(f"This Python or its transformers is too old for {', '.join(lacks)}.")
    if results["rehearsal"]:
        notes.append("This was a rehearsal on tiny sizes, so the benchmark's figures mean nothing.")
    elif results["layers"] != LAYERS:
        notes.append(f"The targets are for {LAYERS} layers, and this had {results['layers']}.")
    verdicts = ("FAILED", "passed")
    speeds = broken or [row for k, own in shapes.items() for row in _TARGETS[k](*own.values())]
    parts = (
        f"# The GPU check {verdicts[passed]}",
        " ".join(notes),
        _table("Kernel, against PyTorch", kernels, verdicts),
        _table("Model, against transformers", models, verdicts),
        speeds and _table("Benchmark", speeds, verdicts if broken else ("missed", "reached")),
    )
    return "\n\n".join(part for part in parts if part) + "\n", passed
