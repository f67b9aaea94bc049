"""Run every causal LM in transformers, and compare it with transformers.

    python scripts/sweep_models.py 5              # all of 5.27's; writes docs/data/sweep5.json
    python scripts/sweep_models.py 4              # all of the installed 4's; writes sweep.json
    python scripts/sweep_models.py 5 qwen3 olmo2  # updates these rows

Each is a tiny random checkpoint, run in float32 on a batch of prompts: by the route that it takes
by itself, and forced through the backend. transformers 5 judges in an environment of its own. The
exit status is 1 if a model gives other results, or fails without being refused by name.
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

from support import causal_lms, newest  # noqa: E402
from support.engines import Failure  # noqa: E402
from support.process import fresh  # noqa: E402

#: By release: how the judge is called, how vLLM is, and the file of results.
RELEASES: dict[str, tuple[Any, Any, str]] = {
    "4": (partial(fresh, python=sys.executable), fresh, "sweep.json"),
    "5": (newest.in_judge, newest.beside_vllm, "sweep5.json"),
}


def verdict(folder: str, run: Any, fault: Any) -> dict[str, Any]:
    if isinstance(run, Failure):
        if not (refused := run.kind == "UnsupportedError"):
            print(run.trace[-1500:], file=sys.stderr)
        why = run.message.replace(folder, "it").splitlines()[0][:300]
        return {"outcome": "refused" if refused else "fails", "path": None, "why": why}
    outcome = "matches" if not fault else "wrong" if fault.kind == "AssertionError" else "fails"
    why = run.plan and (run.plan["why_not_paged"] or run.plan["why_eager"])
    return {"outcome": outcome, "path": causal_lms.path_of(run), "why": why}


def sweep(release: str, folders: dict[str, str], env: dict[str, str]) -> dict[str, Any]:
    judge, engine, _ = RELEASES[release]
    cases = {name: {"model": folder} for name, folder in folders.items()}
    runs = engine(causal_lms.run_each, cases, env=env, timeout=3600)
    ran: dict[str, Any] = {
        n: (folders[n], r.completions, {}) for n, r in runs.items() if not isinstance(r, Failure)
    }
    faults = judge(newest.faults, ran, timeout=3600)
    return {name: verdict(folders[name], run, faults.get(name)) for name, run in runs.items()}


def main(release: str, *chosen: str) -> int:
    judge, _, file = RELEASES[release]
    version, classes = judge(causal_lms.all_of_them)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        made = judge(newest.save_each, scratch, {name: (name, {}) for name in chosen or classes})
        folders = {name: own for name, own in made.items() if not isinstance(own, Failure)}
        usual, forced = pool.map(partial(sweep, release, folders), ({}, causal_lms.FORCED))
    rows = {name: {"model_type": name, "architecture": classes[name]} for name in made}
    for name, row in rows.items():
        if name in folders:
            row.update(usual[name], backend=forced[name])
        else:
            unbuilt = {
                "outcome": "not built",
                "path": None,
                "why": made[name].message.strip()[:200],
            }
            row.update(unbuilt, backend=unbuilt)
        print(f"{name:26} {row['outcome']:9} {row['backend']['outcome']:9} {row['path'] or ''}")
    result = ROOT / "docs/data" / file
    kept = json.loads(result.read_text())["models"] if chosen else []
    merged = {**{row["model_type"]: row for row in kept}, **rows}
    lines = ",\n".join(json.dumps(merged[name]) for name in sorted(merged))
    result.write_text(f'{{"transformers": "{version}", "models": [\n{lines}\n]}}\n')
    outcomes = {own["outcome"] for row in rows.values() for own in (row, row["backend"])}
    return bool(outcomes & {"wrong", "fails"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if set(sys.argv[1:2]) & set(RELEASES) else __doc__)
