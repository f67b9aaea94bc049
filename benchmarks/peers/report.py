"""Print the tables of docs/performance.md from the results of compare.py, and draw its plot."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

#: By engine, its median rate in each column, in its fastest setting.
Rates = dict[str, dict[str, float]]
#: Each comparison: one of ours, what it is held against, and the target for each column.
TARGETS = (
    ("ours 16-bit", ("llama.cpp F16", "llama.cpp BF16", "transformers"), (1.4, 1.3, 1.5)),
    ("ours GPTQ", ("llama.cpp Q4_0",), (1.2, 1.0, 1.2)),
    ("ours Q4_0", ("llama.cpp Q4_0",), ()),
    ("ours Q8_0", ("llama.cpp Q8_0",), ()),
    ("ours top-p", ("ours 16-bit",), (None, 0.85, 0.85)),
    ("ours top-k", ("ours 16-bit",), (None, 0.85, 0.85)),
    ("ours backend", ("ours 16-bit",), (None, 0.6, 0.6)),
)
COLUMNS = {
    "Prefill": ("prefill", 1, 128),
    "Decode, 1": ("decode", 1, 128),
    "Decode, 16": ("decode", 16, 128),
    "Prefill of 2,000": ("prefill", 1, 2000),
    "Decode after 2,000": ("decode", 1, 2000),
}


def rates_of(results: list[dict[str, Any]]) -> Rates:
    rates: Rates = {}
    for column, (phase, *case) in COLUMNS.items():
        for run in results:
            if [run["sequences"], run["prompt_tokens"]] == case:
                own, rate = rates.setdefault(run["engine"], {}), run[f"{phase}_tokens_per_second"]
                own[column] = max(median(rate), own.get(column, 0))
    return rates


def _table(title: str, rows: dict[str, dict[str, str]]) -> str:
    columns = [own for own in COLUMNS if any(own in cells for cells in rows.values())]
    lines = [[title, *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(cells.get(own, "") for own in columns)] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def limits(report: dict[str, Any], engine: str) -> dict[str, float]:
    """Tokens a second if only the weights were read, or only multiplied in float32."""
    machine, sizes, kind = report["machine"], report["sizes"], engine.split()[-1]
    size, products = sizes["bytes"].get(kind), machine["gflop_per_second"] * 1e9 / 2
    read = {"Decode, 1": machine["read_gb_per_second"] * 1e9 / (size or sizes["bytes"]["16-bit"])}
    if size and kind != "16-bit":  # these multiply bytes
        return read
    whole = sizes["body"] + sizes["head"]
    return {**read, "Prefill": products / sizes["body"], "Decode, 16": products / whole}


def tables(report: dict[str, Any]) -> str:
    rates, shown, ratios = rates_of(report["results"]), {}, {}
    for engine, own in rates.items():
        most = {} if engine == "transformers" else limits(report, engine)
        shares = {column: f" ({own[column] / most[column]:.0%})" for column in own.keys() & most}
        shown[engine] = {key: f"{rate:,.0f}{shares.get(key, '')}" for key, rate in own.items()}
    for ours, others, targets in TARGETS:
        peers, wanted = [rates[own] for own in others if own in rates], dict(zip(COLUMNS, targets))
        if peers and ours in rates:
            ratios[
                f"{ours}, over {others[0] if len(others) == 1 else 'the fastest 16-bit peer'}"
            ] = {
                key: f"{rate / max(peer[key] for peer in peers):.2f}"
                + (f" (target {wanted[key]})" if wanted.get(key) else "")
                for key, rate in rates[ours].items()
            }
    return f"{_table('Tokens a second', shown)}\n\n{_table('Ratio', ratios)}"


def plot(rates: Rates, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.6), sharey=True, layout="constrained")
    colours = [{"o": "#1f6fb4", "l": "#e08a1e"}.get(engine[0], "#7b7b7b") for engine in rates]
    for panel, column in zip(panels, COLUMNS):
        bars = panel.barh(list(rates), [own[column] for own in rates.values()], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
        panel.set_title(f"{column}: tokens a second")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, nargs="?", help="the SVG or PNG file to write")
    given = parser.parse_args()
    measured = json.loads(given.results.read_text())
    print(tables(measured))
    if given.plot:
        plot(rates_of(measured["results"]), given.plot)
