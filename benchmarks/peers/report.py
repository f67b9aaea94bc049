"""Print the tables of docs/performance.md from the results of compare.py, and draw its plot."""

from __future__ import annotations

import argparse
import json
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

ENGINES = ("layer", "llama.cpp", "transformers", "unoptimised")
LABELS = ("vllm_hijack", *ENGINES[1:])
COLOURS = ("#1f6fb4", "#e08a1e", "#7b7b7b", "#b9d3ea")
Row = tuple[str, dict[str, float]]


def rows_of(results: list[dict[str, Any]], phase: str) -> list[Row]:
    """For each model and case, each engine's median rate in its faster setting."""
    rows = []
    for (model, sequences, tokens), runs in groupby(
        results, lambda run: (run["model"], run["sequences"], run["prompt_tokens"])
    ):
        rates: dict[str, float] = {}
        for run in runs:
            rate = median(run[f"{phase}_tokens_per_second"])
            rates[run["engine"]] = max(rate, rates.get(run["engine"], 0))
        name = model.rpartition("/")[2].removesuffix("-Instruct")
        rows.append((f"{name}, {sequences} x {tokens:,}", rates))
    return rows


def table(results: list[dict[str, Any]]) -> str:
    lines = [f"| Tokens a second | Sequences x prompt | {' | '.join(LABELS)} | Ratio |"]
    lines.append("|---" * (len(ENGINES) + 3) + "|")
    for phase in ("decode", "prefill"):
        for name, rates in rows_of(results, phase):
            ratio = rates["layer"] / max(rates["llama.cpp"], rates["transformers"])
            model, _, case = name.partition(", ")
            cells = " | ".join(
                f"{rates[engine]:.{int(rates[engine] < 100)}f}" for engine in ENGINES
            )
            lines.append(f"| {model}, {phase} | {case} | {cells} | **{ratio:.2f}** |")
    return "\n".join(lines)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4.6), sharey=True, layout="constrained")
    for panel, phase in zip(panels, ("decode", "prefill")):
        rows = rows_of(results, phase)
        for index, (engine, label, colour) in enumerate(zip(ENGINES, LABELS, COLOURS)):
            places = [row + 0.2 * index - 0.3 for row in range(len(rows))]
            bars = panel.barh(places, [r[engine] for _, r in rows], 0.2, color=colour, label=label)
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
        panel.set_yticks(range(len(rows)), [name for name, _ in rows])
        panel.set_title(f"{phase.capitalize()}, tokens a second")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, help="the SVG or PNG file to write")
    given = parser.parse_args()
    measured = json.loads(given.results.read_text())["results"]
    print(table(measured))
    plot(measured, given.plot)
