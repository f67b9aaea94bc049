"""Put a run's results into docs/data/results.json, from which the support table is written.

Usage: record_results.py REPORT.xml, in the environment that ran the tests. Each file of tests in
pytest's JUnit report replaces that file's earlier counts, so give it runs of whole files only.
It also takes the GPU check's report.json, in the environment of the release that was packed.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

from vllm_hijack.compat.release import identify

RESULTS = Path(__file__).parents[1] / "docs/data/results.json"
_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def counts(report: Path) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        module = case.get("classname") or case.get("name", "")  # a whole file may be skipped
        outcome = next((_OUTCOMES[own.tag] for own in case if own.tag in _OUTCOMES), "passed")
        found["/".join(module.split(".")[1:3])][outcome] += 1
    return found


def counts_on_a_gpu(report: Path) -> dict[str, Counter[str]]:
    sys.path.append(str(RESULTS.parents[2] / "benchmarks"))
    results = json.loads(report.read_text())
    if results["machine"]["device"] != "cuda":
        sys.exit(f"{report} is of a rehearsal without a GPU. Give one that was made on a GPU.")
    kernels, models = import_module("gpu_check.report").tested(results)
    return {"gpu_check": Counter("passed" if good else "failed" for *_, good in kernels + models)}


def record(release: str, found: dict[str, Counter[str]]) -> None:
    results = json.loads(RESULTS.read_text())
    own = results.setdefault(release, {})
    for file, new in found.items():
        # Some files run only in an environment of their own, and are skipped in the others.
        if new["passed"] or new["failed"] or file not in own:
            own[file] = ", ".join(f"{count} {name}" for name, count in sorted(new.items()))
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    given = Path(sys.argv[1])
    record(identify().release, (counts_on_a_gpu if given.suffix == ".json" else counts)(given))
