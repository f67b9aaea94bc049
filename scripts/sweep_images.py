"""Show images to every image-text model in transformers, and compare it with transformers.

    python scripts/sweep_images.py 5                # all of 5.27's; writes docs/data/images5.json
    python scripts/sweep_images.py 4                # all of the installed 4's; writes images.json
    python scripts/sweep_images.py 5 llava gemma3   # updates these rows

Each is a tiny random checkpoint with its own kind of processor. It runs on the backend in float32,
with chunked prefill, on prompts with no image, one and three. One is "not built" if transformers
itself can't generate from what this script makes. The exit status is 1 if a model gives other
results, or fails without being refused by name.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
os.environ.update(
    VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)

from support import causal_lms, installs, newest, seeing  # noqa: E402
from support.engines import Failure  # noqa: E402
from support.process import fresh  # noqa: E402


def row(outcome: str, failure: Failure | None = None, folder: str = "\0") -> dict[str, Any]:
    if outcome in ("wrong", "fails") and failure:
        print(folder, failure.trace[-1500:], file=sys.stderr)
    lines = failure.message.replace(folder, "it").strip().splitlines() if failure else []
    return {"outcome": outcome, "why": lines[0][:300] if lines else None}


def sweep(judge: Any, engine: Any, names: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        made = judge(seeing.save_working, scratch, names)
        rows = {n: row("not built", own) for n, own in made.items() if isinstance(own, Failure)}
        folders = {name: own for name, own in made.items() if name not in rows}
        runs = engine(seeing.sweep_each, folders, env=causal_lms.FORCED, timeout=3600)
        ran = {name: own for name, own in runs.items() if not isinstance(own, Failure)}
        faults = judge(seeing.faults, ran)
    for name, folder in folders.items():
        if name not in ran:
            outcome = "refused" if runs[name].kind == "UnsupportedError" else "fails"
            rows[name] = row(outcome, runs[name], folder)
        elif fault := faults[name]:
            rows[name] = row("wrong" if fault.kind == "AssertionError" else "fails", fault, folder)
        else:
            rows[name] = row("matches")
    return rows


def main(release: str, *chosen: str) -> int:
    python = installs.judges_python() if release == "5" else sys.executable
    judge = partial(fresh, python=python, timeout=3600)
    engine = newest.beside_vllm if release == "5" else fresh
    version, classes = judge(seeing.all_of_them)
    names, rows = list(chosen or classes), {}
    with ThreadPoolExecutor(2) as pool:
        for part in pool.map(
            partial(sweep, judge, engine), filter(None, (names[::2], names[1::2]))
        ):
            rows.update({n: {"model_type": n, "architecture": classes[n], **part[n]} for n in part})
    for name, own in sorted(rows.items()):
        print(f"{name:26} {own['outcome']:9} {own['why'] or ''}")
    result = ROOT / "docs/data" / f"images{release.strip('4')}.json"
    kept = json.loads(result.read_text())["models"] if chosen else []
    merged = {**{own["model_type"]: own for own in kept}, **rows}
    lines = ",\n".join(json.dumps(merged[name]) for name in sorted(merged))
    result.write_text(f'{{"transformers": "{version}", "models": [\n{lines}\n]}}\n')
    return any(own["outcome"] in ("wrong", "fails") for own in rows.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:2] in (["4"], ["5"]) else __doc__)
