"""Force every causal LM in transformers through the backend, and compare it with transformers.

    python scripts/sweep_models.py              # all of them; writes docs/data/sweep.json
    python scripts/sweep_models.py qwen3 olmo2  # updates these rows

Each is a tiny random checkpoint, run in float32 on a batch of prompts. The exit status is 1 if one
gives other results, or fails without being refused by name.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULT = ROOT / "docs/data/sweep.json"
sys.path.insert(0, str(ROOT / "tests"))
os.environ.update(
    VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)

import transformers  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from support import causal_lms, reference  # noqa: E402
from support.engines import Failure  # noqa: E402
from support.process import fresh  # noqa: E402


def judge(folder: str, run: Any) -> dict[str, Any]:
    if isinstance(run, Failure):
        refused = run.kind == "UnsupportedError"
        if not refused:
            print(run.trace[-1500:], file=sys.stderr)
        return {
            "outcome": "refused" if refused else "fails",
            "why": run.message.replace(folder, "it").splitlines()[0][:300],
        }
    row = {
        "path": "paged" if run.plan["layers"] else "own cache",
        "cuda_graph": not run.plan["why_eager"],
        "why": run.plan["why_not_paged"] or run.plan["why_eager"],
    }
    if run.plan["way"] == "uncached":
        row["path"] = "no cache"
    try:
        reference.assert_matches(reference.masked(folder), run.completions)
    except AssertionError:
        return {**row, "outcome": "wrong"}
    except Exception as error:
        return {**row, "outcome": "fails", "why": f"transformers fails: {error!r:.200}"}
    return {**row, "outcome": "matches"}


def sweep(model_types: list[str], scratch: str) -> dict[str, dict[str, Any]]:
    rows, cases = {}, {}
    for name in model_types:
        rows[name] = {
            "model_type": name,
            "architecture": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name],
            "path": None,
        }
        try:
            cases[name] = {"model": causal_lms.save_causal_lm(Path(scratch, name), name)}
        except Exception as error:
            rows[name].update(outcome="not built", why=f"{error!r:.200}")
    runs = fresh(causal_lms.run_each, cases, env=causal_lms.FORCED, timeout=3600)
    for name, run in runs.items():
        rows[name].update(judge(cases[name]["model"], run))
    return rows


def main(chosen: list[str]) -> int:
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        rows = sweep(chosen or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), scratch)
    for row in rows.values():
        print(f"{row['model_type']:22} {row['outcome']:9} {row['path'] or '':9} {row['why'] or ''}")
    kept = json.loads(RESULT.read_text())["models"] if chosen and RESULT.exists() else []
    merged = {**{row["model_type"]: row for row in kept}, **rows}
    lines = ",\n".join(json.dumps(merged[name]) for name in sorted(merged))
    RESULT.parent.mkdir(exist_ok=True)
    RESULT.write_text(
        f'{{"transformers": "{transformers.__version__}", "models": [\n{lines}\n]}}\n'
    )
    return any(row["outcome"] in ("wrong", "fails") for row in rows.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
