"""Prove a model on this machine: run it under the profile, and compare it with transformers."""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from vllm_hijack.cli import options
from vllm_hijack.cli.output import print_json, print_table
from vllm_hijack.cli.run import checked_environment
from vllm_hijack.compat import release
from vllm_hijack.core.errors import HijackError, shorten
from vllm_hijack.verify import stock, verdict
from vllm_hijack.verify.packs import with_pack

_WORDS = {True: "passed", False: "FAILED", None: "skipped"}


def _tolerance(text: str) -> float:
    try:
        if 0 < float(text) < 1e3:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{shorten(text)} is no number above 0, such as 2e-3")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--pack", type=Path, metavar="DIR", help="a pack that is not installed")
    parser.add_argument(
        "--against-stock",
        action="store_const",
        const=[],
        dest="passed_on",  # which gets the flags that this parser doesn't know
        default=argparse.SUPPRESS,
        help="compare tokens and speed with stock vLLM instead; further flags go to vLLM",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="for that comparison's report")
    add_checks(parser)


def add_checks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--serve", action="store_true", help="check the OpenAI server too, on 127.0.0.1")
    add("--prompt-tokens", type=options.count, help="of the longest prompt (default: 300)")
    add("--new-tokens", type=partial(options.count, least=2), default=16, help="(default: 16)")
    add(
        "--tolerance",
        type=_tolerance,
        default=verdict.TOLERANCE,
        help="of a logit in float32 (default: %(default)s)",
    )
    add("--verbose", action="store_true", help="show the engine's log")
    options.add_engine(parser)
    options.add_settings(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if hasattr(arguments, "passed_on"):
        return _against_stock(arguments)
    if arguments.output:
        raise HijackError("--output is for --against-stock. To save this report, redirect --json.")
    report = make_report(arguments, arguments.pack)
    print_json(report) if arguments.json else show(report)
    return 0 if report["ok"] else 1


@contextmanager
def _prepared(
    arguments: argparse.Namespace, pack: Path | None
) -> Iterator[tuple[verdict.Request, dict[str, str]]]:
    release.identify()
    given = arguments.prompt_tokens, arguments.new_tokens, arguments.tolerance, arguments.serve
    request = verdict.Request(options.engine(arguments), *given)
    environment = checked_environment(arguments)
    with with_pack(pack, environment) if pack else nullcontext(environment) as own:
        yield request, own


def make_report(arguments: argparse.Namespace, pack: Path | None) -> dict[str, Any]:
    with _prepared(arguments, pack) as (request, environment):
        report = verdict.verify(request, environment, arguments.verbose)
        return {**report, "class_file": str(Path(report["class_file"]).resolve())}


def _against_stock(arguments: argparse.Namespace) -> int:
    if arguments.serve:
        raise HijackError("--against-stock compares engines, not servers. Leave out --serve.")
    path = arguments.output or Path(time.strftime("vllm-hijack-report-%Y%m%d-%H%M%S.json"))
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise HijackError(f"The report can't be written to {path}. Name another in --output.")
    flags = [flag for flag in arguments.passed_on if flag != "--"]
    with _prepared(arguments, arguments.pack) as (request, environment):
        report = stock.compare(request, flags, environment, arguments.verbose)
    path.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.json:
        print_json(report)
    else:
        where = ", ".join(dict.fromkeys(report["devices"])) or "no GPU"
        print("{model} in {dtype}, on the profile {profile}".format(**report), f"({where})\n")
        _print_checks(report)
        result = "is a drop-in" if report["ok"] else "is NOT a drop-in"
        print(f"\nvllm_hijack {result} here. The report is in {path}.")
    return 0 if report["ok"] else 1


def _print_checks(report: dict[str, Any]) -> None:
    print_table([(c["name"], _WORDS[c["passed"]], c["detail"]) for c in report["checks"]])


def show(report: dict[str, Any]) -> None:
    error, ratio, lengths = report["logit_error"], report["error_ratio"], report["prompt_tokens"]
    rows = [
        ("model", "{model} in {dtype}, on the profile {profile}".format(**report)),
        ("route", report["route_in_words"]),
        ("class", report["class"]),
        ("reference", f"transformers {report['transformers']} in float32, without vllm_hijack"),
        ("prompts", f"{report['inputs']}, of {', '.join(map(str, lengths))} tokens"),
        ("greedy tokens", "{agreeing} of {of} agree".format(**report["greedy"])),
        ("logit error", "not a number" if error is None else f"{error:.2g} at most"),
    ]
    if ratio is not None:
        rows.append(("error ratio", f"{ratio:.2f} of transformers' own in {report['dtype']}"))
    if report["first_divergence"]:
        rows.append(("first divergence", report["first_divergence"]["where"]))
    if window := report["unreached_window"]:
        rows.append(("not reached", f"the window of {window} tokens; raise --prompt-tokens"))
    print_table(rows)
    print()
    _print_checks(report)
    print("\nThe model is right here." if report["ok"] else "\nThe model is NOT right here.")
