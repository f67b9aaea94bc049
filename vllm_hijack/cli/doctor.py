"""Check whether vLLM will run here, and say how to fix what is wrong."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_hijack.cli import options, plan
from vllm_hijack.cli.output import print_json, print_table
from vllm_hijack.compat import dependencies, own_device, release
from vllm_hijack.compat.dependencies import Finding
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.detect import device_nodes, look_for
from vllm_hijack.core.errors import HijackError
from vllm_hijack.core.memory import free_host_memory
from vllm_hijack.core.packs import Packs, load_packs
from vllm_hijack.core.profile import Profile
from vllm_hijack.core.profile_file import load_profile
from vllm_hijack.layer import select_profile
from vllm_hijack.ops.cpu import library

_PACKAGES = ("vllm-hijack", "vllm", "torch", "transformers", "numpy", "ray", "wrapt")
_SDKS = ("torch-xla", "torch-neuronx", "transformers-neuronx", "neuronx-cc", "torch-mlu")
_TRIAL_SECONDS = 300


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument("--quick", action="store_true", help="don't start an engine")


def run(arguments: argparse.Namespace) -> int:
    report = _examine(arguments)
    print_json(report) if arguments.json else _print(report)
    return 0 if report["ok"] else 1


def _examine(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = options.settings(arguments)
    findings = list(dependencies.findings())
    report: dict[str, Any] = {
        "hardware": _hardware(),
        "versions": {
            "python": platform.python_version(),
            **{name: dependencies.version(name) for name in _PACKAGES},
            **{name: own for name in _SDKS if (own := dependencies.version(name))},
        },
        "label": release.label() or None,
        "release": None,
        "profile": None,
        "cpu_kernels": None,
        "cpu_extensions": [],
    }

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except HijackError as error:
            findings.append(Finding(str(error), "", fatal=True))

    with reporting():
        found = release.identify()
        report.update(release=found.release, path=str(found.path))
        if found.mislabelled:
            label = f"is labelled {found.label}" if found.label else "has no label"
            problem = f"vLLM {label}, but its code is that of {found.release}, and is patched so"
            findings.append(Finding(problem, "", fatal=False))
    with reporting():
        if settings.profile == "off":
            report["profile"] = {"name": "off", "why": "vllm_hijack is switched off"}
        else:
            packs = load_packs()
            profile, why = select_profile(settings, packs)
            report["profile"] = {"name": profile.name, "why": why, "evidence": profile.evidence}
            presence = look_for(profile, release.label())
            if not (presence.present or _is_vllms(profile)):
                # The device may have a sign that we don't know, so the trial has the last word.
                problem = f"no sign of the device of the profile {profile.name}: {presence.why}"
                findings.append(Finding(problem, "unset VLLM_HIJACK_PROFILE", arguments.quick))
            elif nodes := len(device_nodes(profile)):
                report["hardware"].update(devices=nodes, device_cores=nodes * profile.limits.cores)
            findings += _out_of_reach(packs, profile.name)
            if profile.supports(Capability.CPU_KERNELS):
                kernels = library.choose()
                report["cpu_kernels"], report["cpu_extensions"] = (
                    kernels.isa,
                    library.variants()[1:],
                )
                if not kernels.isa:
                    problem = f"the slower PyTorch ops run in place of the kernels: {kernels.why}"
                    findings.append(Finding(problem, "", fatal=False))
            if report["release"]:
                findings += _plan_findings(plan.make_report(settings))
    if not arguments.quick and not any(f.fatal for f in findings):
        findings += _trial(options.environment(arguments))
    report["findings"] = [asdict(f) for f in sorted(findings, key=lambda f: not f.fatal)]
    report["started"] = not arguments.quick and not any(f.fatal for f in findings)
    report["ok"] = not any(f.fatal for f in findings)
    return report


def _is_vllms(profile: Profile) -> bool:
    """Whether vLLM drives the profile's device, and finds it. That is proof enough at a start."""
    if profile.supports(Capability.PORTABLE_RUNTIME):
        return False
    return (device := own_device.found()) is not None and profile.device.type in ("", device)


def _out_of_reach(packs: Packs, chosen: str) -> Iterator[Finding]:
    for name in packs.profiles:
        presence = look_for(load_profile(name, packs), release.label())
        if presence.unreachable and name != chosen:
            yield Finding(f"the profile {name} can't be used: {presence.why}", "", fatal=False)


def _plan_findings(planned: dict[str, Any]) -> Iterator[Finding]:
    if why := planned["left_to_vendor"]:
        yield Finding(f"the device is left to its vendor's code: {why}", "", fatal=False)
    for problem in planned["problems"]:
        yield Finding(problem, "", fatal=True)
    for patch in planned["patches"]:
        if patch["mismatch"] and not patch["required"]:
            yield Finding(f"{patch['id']} steps aside: {patch['reason']}", "", fatal=False)


def _trial(environment: dict[str, str]) -> list[Finding]:
    """Metadata can't show every fault, so start an engine, in a process of its own."""
    try:
        trial = subprocess.run(
            [sys.executable, "-m", "vllm_hijack.verify.first_token"],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_TRIAL_SECONDS} s"
    else:
        if trial.returncode == 0:
            return []
        cause = (trial.stderr.strip().splitlines() or [f"exit status {trial.returncode}"])[-1]
    # Not an extra of ours: that would put PyPI's vLLM and torch in the place of a vendor's.
    mend = "install the package that it names; `pip check` lists what vLLM lacks"
    lacks = cause.startswith(("ImportError", "ModuleNotFoundError"))
    return [Finding(f"vLLM does not start: {cause}", mend if lacks else "", True)]


def _hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    affinity = getattr(os, "sched_getaffinity", None)
    return {
        "processor": next(names, platform.machine()),
        "cores": len(affinity(0)) if affinity else os.cpu_count(),
        "free_memory": free_host_memory(),
    }


def _print(report: dict[str, Any]) -> None:
    hardware, profile = report["hardware"], report["profile"]
    free = hardware["free_memory"]
    memory = "" if free is None else f", {free / 2**30:.1f} GiB free"
    if "devices" in hardware:
        memory += "; {devices} devices with {device_cores} cores".format(**hardware)
    print_table(
        [
            ("hardware", f"{hardware['processor']}, {hardware['cores']} cores{memory}"),
            ("profile", f"{profile['name']} ({profile['why']})" if profile else "none"),
            (
                "CPU kernels",
                ", ".join([report["cpu_kernels"] or "none", *report["cpu_extensions"]]),
            ),
            ("vLLM's code", report["release"] or "not a supported release"),
            ("vLLM's label", report["label"] or "none"),
            *((n, v or "not installed") for n, v in report["versions"].items() if n != "vllm"),
        ]
    )
    for finding in report["findings"]:
        print(f"\n{'error' if finding['fatal'] else 'warning'}: {finding['problem']}")
        if finding["mend"]:
            print(f"  fix: {finding['mend']}")
    if report["started"]:
        print("\nvLLM is ready to run.")
    elif report["ok"]:
        print("\nNo error was found. To see whether an engine starts, leave out --quick.")
    else:
        print("\nvLLM will not run.")
