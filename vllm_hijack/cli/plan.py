"""Show each patch: whether it applies, and why."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from vllm_hijack.cli import options
from vllm_hijack.cli.output import print_json, print_table
from vllm_hijack.core.errors import HijackError, shorten, suggest
from vllm_hijack.core.packs import load_packs
from vllm_hijack.core.plan import Decision
from vllm_hijack.core.settings import Settings
from vllm_hijack.layer import plan_for


def add_options(parser: argparse.ArgumentParser) -> None:
    about = "show only the patches with one of these in their id or in a target's name"
    parser.add_argument("filters", nargs="*", metavar="FILTER", help=about)
    options.add_settings(parser)
    options.add_json(parser)


def make_report(settings: Settings) -> dict[str, Any]:
    packs = load_packs()
    report: dict[str, Any] = {"release": None, "profile": "off", "left_to_vendor": None}
    if settings.profile == "off":
        report["problems"] = []
        decisions = [Decision(patch, False, "vllm_hijack is off") for patch in packs.patches]
    else:
        plan = plan_for(settings, packs)
        report.update(release=plan.release, profile=plan.profile.name, problems=plan.problems)
        report["left_to_vendor"] = plan.left_to_vendor or None
        decisions = list(plan.decisions)
    report["models"] = packs.models
    stacks: dict[str, list[str]] = {}
    for patch in (d.patch for d in decisions if d.selected):
        for target in patch.targets:
            stacks.setdefault(target, []).append(patch.id)
    report["stacks"] = {target: ids for target, ids in stacks.items() if len(ids) > 1}
    report["patches"] = [
        {
            "id": d.patch.id,
            "selected": d.selected,
            "reason": d.reason,
            "required": d.patch.required,
            "requires": d.patch.requires,
            "mismatch": d.mismatch,
            "pack": packs.owners[d.patch.id],
            "targets": d.patch.targets,
        }
        for d in sorted(decisions, key=lambda d: d.patch.id)
    ]
    return report


def _matching(patches: list[dict[str, Any]], words: list[str]) -> list[dict[str, Any]]:
    names = {patch["id"]: " ".join((patch["id"], *patch["targets"])).lower() for patch in patches}
    for word in words:
        if not any(word.lower() in own for own in names.values()):
            raise HijackError(f"No patch or target matches {shorten(word)}. {suggest(word, names)}")
    return [p for p in patches if any(word.lower() in names[p["id"]] for word in words or [""])]


def run(arguments: argparse.Namespace) -> int:
    report = make_report(options.settings(arguments))
    report["patches"] = _matching(report["patches"], arguments.filters)
    if arguments.json:
        print_json(report)
    else:
        release = f" on vLLM {report['release']}" if report["release"] else ""
        print(f"Profile {report['profile']}{release}\n")
        if report["left_to_vendor"]:
            print(f"The device is left to its vendor's code: {report['left_to_vendor']}\n")
        rows = [(p["id"], "yes" if p["selected"] else "no", p["reason"]) for p in report["patches"]]
        print_table([("PATCH", "APPLIES", "WHY"), *rows])
        if report["models"]:
            print()
            print_table([("ARCHITECTURE", "A PACK'S CLASS"), *report["models"].items()])
    for problem in report["problems"]:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if report["problems"] else 0
