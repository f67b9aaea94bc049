"""List the hardware profiles, or show one whole."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import Any

from vllm_hijack.cli import options
from vllm_hijack.cli.output import print_json, print_table
from vllm_hijack.compat.release import label
from vllm_hijack.core.detect import look_for
from vllm_hijack.core.packs import Packs, load_packs
from vllm_hijack.core.profile_file import load_profile


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="a profile's name or file, to show it merged")
    options.add_json(parser)


def describe(name: str, packs: Packs) -> dict[str, Any]:
    profile = load_profile(name, packs)
    capabilities = sorted(key for key, has in profile.capabilities.items() if has)
    return {**asdict(profile), "capabilities": capabilities, **asdict(look_for(profile, label()))}


def run(arguments: argparse.Namespace) -> int:
    packs = load_packs()
    found = [describe(n, packs) for n in ([arguments.name] if arguments.name else packs.profiles)]
    if arguments.json:
        print_json({"profiles": found})
    elif arguments.name:
        print_table(_rows(found[0]))
    else:
        rows = [
            (p["name"], "yes" if p["present"] else "no", p["evidence"], p["description"])
            for p in found
        ]
        print_table([("PROFILE", "PRESENT", "EVIDENCE", "DESCRIPTION"), *rows])
    return 0


def _rows(table: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in table.items():
        if isinstance(value, dict):
            rows += _rows(value, f"{prefix}{key}.")
        else:
            rows.append((prefix + key, value if isinstance(value, str) else json.dumps(value)))
    return rows
