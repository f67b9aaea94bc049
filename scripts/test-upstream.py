"""Run vLLM 0.6.2's own tests without and with vllm_hijack. What passes without must pass with."""

from __future__ import annotations

import argparse
import gc
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from fnmatch import fnmatch
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import pytest

RELEASE = "0.6.2"
SHA256 = "2fffd856a25d3defa38a539150fccf9126959ce4c6781c1c5a76d5da7216af59"
TOOLS = ["setuptools-scm==8.1.0", "pytest-asyncio==1.5.0", "pytest-timeout==2.4.0"]
SCRATCH = Path(sys.prefix).with_name(f"upstream-{RELEASE}")
#: Under tests/. The rest need a GPU, Ray, a model that isn't fetched, or an outside host.
FILES = """
    async_engine/test_request_tracker.py
    core/test_*.py core/block/test_*.py
    distributed/test_pipeline_partition.py
    engine/test_arg_utils.py engine/test_multiproc_workers.py engine/output_processor
    entrypoints/openai/test_cli_args.py entrypoints/openai/test_chat_template.py
    entrypoints/openai/test_serving_chat.py entrypoints/openai/test_serving_engine.py
    kernels/test_attention_selector.py
    lora/test_utils.py
    models/test_registry.py
    multimodal/test_base.py
    spec_decode/test_batch_expansion.py spec_decode/test_dynamic_spec_decode.py
    spec_decode/test_spec_decode_worker.py spec_decode/test_utils.py
    tokenization/test_cached_tokenizer.py tokenization/test_detokenize.py
    tokenization/test_tokenizer_group.py
    worker/test_model_input.py
    test_embedded_commit.py test_inputs.py test_logger.py test_sampling_params.py test_scalartype.py
    test_sequence.py test_utils.py
""".split()  # noqa: SIM905
#: Cases in those files that start Ray, which asks the clouds' metadata addresses where it is.
STARTS_RAY = re.compile(r"(?<![a-z])ray(?![a-z])")
#: Tests that pass only without vllm_hijack, and why. docs/contributing.md has the same list.
EXPECTED: dict[str, str] = {
    "*::test_alloc_promotion*": "requests.own_blocks never joins a block that was not written",
    "*::test_empty_input_batch*": "requests.swap_only gives a step with no request to the scorer",
}


def fetch() -> None:
    """Put the tests, their tools and GPT-2's tokenizer in the scratch folder."""
    from huggingface_hub import snapshot_download

    if (SCRATCH / ".fetched").exists():
        return
    shutil.rmtree(SCRATCH, ignore_errors=True)
    tools, pip = SCRATCH / "tools", [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-deps", "--target", tools, *TOOLS], check=True)
    # pip runs setup.py to read the metadata, but only once the hash has matched.
    wanted = SCRATCH / "requirements.txt"
    wanted.write_text(f"vllm=={RELEASE} --hash=sha256:{SHA256}")
    options = ["--no-deps", "--no-binary=vllm", "--no-build-isolation", "--dest", str(SCRATCH)]
    env = {**os.environ, "PYTHONPATH": str(tools), "VLLM_TARGET_DEVICE": "empty"}
    subprocess.run([*pip, "download", *options, "-r", wanted], env=env, check=True)
    with tarfile.open(SCRATCH / f"vllm-{RELEASE}.tar.gz") as archive:
        # Not its vllm folder, which would hide the installed one.
        own = re.compile(r"[^/]+/(tests/|examples/|pyproject.toml)")
        archive.extractall(SCRATCH, [m for m in archive if own.match(m.name)], filter="data")
    hub = SCRATCH / "huggingface" / "hub"
    snapshot_download("openai-community/gpt2", cache_dir=hub, allow_patterns=["*.json", "*.txt"])
    (hub / "models--gpt2").symlink_to("models--openai-community--gpt2")  # its older name
    (SCRATCH / ".fetched").touch()


def run(name: str, profile: str, only: set[str] | None = None) -> dict[str, str]:
    """Each test's outcome, from a network namespace that has only loopback."""
    job, outcomes, log = (SCRATCH / f"{name}.{kind}" for kind in ("job", "jsonl", "log"))
    job.write_text(json.dumps(only and sorted(only)))
    outcomes.write_text("")
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "VLLM_HIJACK_PROFILE"))}
    env.update(
        HF_HOME=str(SCRATCH / "huggingface"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        PYTHONPATH=str(SCRATCH / "tools"),
        **({"VLLM_HIJACK_PROFILE": profile} if profile else {}),
    )
    print(f"Running {name} vllm_hijack. The log is {log}.", flush=True)
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with log.open("w") as output:
        done = subprocess.run(
            [*isolated, sys.executable, Path(__file__).resolve(), "--child", job],
            cwd=SCRATCH / f"vllm-{RELEASE}" / "tests",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    if done.returncode:
        sys.exit(
            f"{log.read_text()[-2000:]}\nThe run did not finish. It needs `unshare -rn` and ip."
        )
    return dict(map(json.loads, outcomes.read_text().splitlines()))


class Recorder:
    """The pytest plugin that chooses the tests and writes their outcomes down."""

    def __init__(self, job: Path) -> None:
        self.only = set(json.loads(job.read_text()) or ())
        self._outcomes = job.with_suffix(".jsonl")

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if not STARTS_RAY.search(item.nodeid)]
        items[:] = [item for item in items if not self.only or item.nodeid in self.only]
        gc.collect()
        gc.freeze()  # upstream collects garbage after every test

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            with self._outcomes.open("a") as file:
                print(json.dumps([report.nodeid, report.outcome]), file=file)


def child(job: Path) -> int:
    import vllm  # noqa: F401

    assert ("vllm_hijack.layer" in sys.modules) == ("VLLM_HIJACK_PROFILE" in os.environ)
    recorder = Recorder(job)
    files = [str(path) for pattern in FILES for path in sorted(Path().glob(pattern))]
    if recorder.only:
        files = [
            file for file in files if any(t.startswith(f"tests/{file}") for t in recorder.only)
        ]
    options = ["-q", "--timeout=120", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    options += ["--disable-warnings", "--rootdir=..", f"--tb={'short' if recorder.only else 'no'}"]
    status = pytest.main([*options, *files], plugins=[recorder])
    return int(status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))


def passing_without() -> set[str]:
    """Kept for as long as the list of files and the installed packages stay the same."""
    packages = sorted({f"{one.name} {one.version}" for one in distributions()})
    state = hashlib.sha256(repr((FILES, STARTS_RAY, packages)).encode()).hexdigest()
    kept = SCRATCH / f"without-{state[:12]}.json"
    if not kept.exists():
        kept.write_text(json.dumps(run("without", "")))
    outcomes = json.loads(kept.read_text())
    passed = {test for test, outcome in outcomes.items() if outcome == "passed"}
    print(f"Without vllm_hijack, {len(passed)} of {len(outcomes)} tests pass.")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="compare only these, as tests/core")
    parser.add_argument("--profile", default="auto", help="the profile of the second run")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return child(arguments.child)
    fetch()
    wanted = {test for test in passing_without() if test.startswith(arguments.prefix)}
    if not wanted:
        parser.error(f"no test that starts with {arguments.prefix!r} passes without vllm_hijack")
    outcomes = run("with", arguments.profile, wanted)
    lost = sorted(test for test in wanted if outcomes.get(test) != "passed")
    print(f"With vllm_hijack, {len(wanted) - len(lost)} of {len(wanted)} still pass.")
    for pattern, reason in EXPECTED.items():
        if known := [test for test in lost if fnmatch(test, pattern)]:
            print(f"Expected, {len(known)} of {pattern}: {reason}")
            lost = [test for test in lost if test not in known]
    for test in lost:
        print(f"Passes only without: {test}")
    return int(bool(lost))


if __name__ == "__main__":
    sys.exit(main())
