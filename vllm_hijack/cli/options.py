"""Options that several commands share."""

from __future__ import annotations

import argparse
import os

from vllm_hijack.core.settings import PROFILE, SKIP, Settings


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", help=f"a name, a file, auto or off; overrides {PROFILE}")
    parser.add_argument("--skip", help=f"patch ids or groups, comma-separated; overrides {SKIP}")


def environment(arguments: argparse.Namespace) -> dict[str, str]:
    """This process's environment, with the options laid over it."""
    given = {PROFILE: arguments.profile, SKIP: arguments.skip}
    return {**os.environ, **{name: value for name, value in given.items() if value is not None}}


def settings(arguments: argparse.Namespace) -> Settings:
    return Settings.read(environment(arguments))
