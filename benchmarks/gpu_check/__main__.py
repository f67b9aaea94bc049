"""Test the kernels, compare tiny models with transformers, run the benchmark, write a report.

Each job has a process of its own. Those in `host` see only the host's packages, so the judge and
the benchmark's peer are its own transformers. Those in `ours` see the bundle's packages first.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import plan, report

BUNDLE = Path(__file__).resolve().parents[1]
#: The share of the time by which the tests must end, so that the benchmark has the rest.
_FOR_TESTS = 0.6
_JOB = """
import importlib, json, pathlib, sys
module, name, arguments, answer = sys.argv[1:]
result = getattr(importlib.import_module(module), name)(**json.loads(arguments))
pathlib.Path(answer).write_text(json.dumps(result))
"""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


class Jobs:
    def __init__(self, log: Path, scratch: Path) -> None:
        self.log, self.scratch, self.profile, self.deadline = log, scratch, "off", 0.0
        self.start = time.monotonic()

    def run(self, job: str, label: str = "", skip: str = "", **arguments: Any) -> dict[str, Any]:
        """The job's result, or its `error`."""
        (side, name), title = job.split("."), f"{job} {label}".strip()
        answer, log = (self.scratch / f"{title}.{kind}" for kind in ("json", "log"))
        path = [*[BUNDLE / "site"] * (side == "ours"), BUNDLE, os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            **_OFFLINE,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "PYTHONUNBUFFERED": "1",  # so that an error is the log's last line
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_HIJACK_PROFILE": self.profile if side == "ours" else "off",
            "VLLM_HIJACK_SKIP": skip,
        }
        call = f"gpu_check.{side}", name, json.dumps(arguments), str(answer)
        with log.open("w") as file:
            options: Any = {"stdout": file, "stderr": file, "start_new_session": True}
            process = subprocess.Popen(
                [sys.executable, "-c", _JOB, *call], env=environment, cwd=self.scratch, **options
            )
        try:
            status = process.wait(max(self.deadline - time.monotonic(), 0))
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            error = f"signal {-status} ended it" if status < 0 else last
        except subprocess.TimeoutExpired:
            error = "its time ran out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with self.log.open("a") as file:
            file.write(f"\n== {title}\n{log.read_text(errors='replace')}")
        said = "done" if answer.exists() else error
        print(f"{time.monotonic() - self.start:3.0f} s  {title}: {said}", flush=True)
        return json.loads(answer.read_text()) if answer.exists() else {"error": error[:300]}


def test(jobs: Jobs, machine: dict[str, Any], rehearse: bool, names: list[str]) -> dict[str, Any]:
    device, dtype, folder = machine["device"], machine["dtype"], str(jobs.scratch)
    workers = min(len(os.sched_getaffinity(0)) // 2, 7) or 1  # for kernels, and as many for models
    kernels = {"device": device, "dtypes": ["float32", dtype], "count": 3 if rehearse else 8}
    engines = {"folder": folder, "dtype": dtype if device == "cuda" else None}

    def check_kernels(part: int) -> dict[str, Any]:
        return jobs.run("ours.kernels", str(part), part=part, parts=workers, **kernels)

    def generate(names: list[str]) -> dict[str, Any]:
        # vLLM can't profile a GPU's memory while other processes take and free it.
        return jobs.run("ours.generate", names[0], "executor.gpu_worker", names=names, **engines)

    with ThreadPoolExecutor(2 * workers) as pool:
        checked = pool.map(check_kernels, range(workers))
        saved = jobs.run("host.save_models", folder=folder, names=names)
        shares = filter(None, (names[part::workers] for part in range(workers)))
        failed = [own for own in (saved, *pool.map(generate, shares)) if "error" in own]
        judged = jobs.run("host.judge", folder=folder)
        return {"kernels": list(checked), "models": [judged, *failed]}


def main() -> int:
    parser = argparse.ArgumentParser("check", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("report"), help="the report's folder (default: report)")
    add("--seconds", type=int, default=560, help="when to give up on what is left (default: 560)")
    add("--layers", type=int, default=plan.LAYERS, help="fewer for a small GPU (default: 32)")
    add("--models", nargs="+", choices=plan.MODELS, default=list(plan.MODELS), help="some only")
    add("--rehearse", action="store_true", help="tiny sizes, and with no GPU the interpreter")
    add("--tests-only", action="store_true", help="leave the benchmark out")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "log.txt"
    log.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = Jobs(log, Path(scratch))
        jobs.deadline = jobs.start + _FOR_TESTS * options.seconds
        machine = jobs.run("host.machine")
        if "error" in machine:
            parser.error(f"this Python needs torch, Triton and transformers: {machine['error']}")
        if machine["device"] != "cuda" and not options.rehearse:
            parser.error("torch finds no GPU. To run in Triton's interpreter, pass --rehearse.")
        jobs.profile = "triton" if machine["device"] == "cuda" else "triton-cpu"
        results = {"machine": machine, "rehearsal": options.rehearse, "layers": options.layers}
        names = [name for name in options.models if name not in machine["lacks"]]
        results.update(test(jobs, machine, options.rehearse, names))

        jobs.deadline = jobs.start + options.seconds
        shapes = {"dense": plan.dense(options.rehearse, options.layers)}
        if "qwen3_5_text" in names:
            shapes["hybrid"] = plan.hybrid(options.rehearse)
        where = {"device": machine["device"], "dtype": machine["dtype"], "folder": scratch}
        for shape, sizes in () if options.tests_only else shapes.items():
            sides = {"vllm_hijack": f"ours.{shape}", "transformers": "host.decode"}
            results[shape] = {k: jobs.run(job, shape, **where, **sizes) for k, job in sides.items()}
    results["seconds"] = round(time.monotonic() - jobs.start)
    text, passed = report.write(results)
    (options.out / "report.json").write_text(json.dumps(results, indent=1))
    (options.out / "report.md").write_text(text)
    print(f"\n{text}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
