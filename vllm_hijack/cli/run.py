"""Run a command with vllm_hijack switched on in each of its Python processes."""

from __future__ import annotations

import argparse
import os
from typing import NoReturn

from vllm_hijack.cli import options
from vllm_hijack.core.errors import HijackError, PatchError
from vllm_hijack.core.packs import load_packs
from vllm_hijack.core.settings import PROFILE
from vllm_hijack.layer import lasting_choice, plan_for


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="-- COMMAND [ARGUMENT ...]")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise HijackError("Name a command, as in: vllm-hijack run -- python app.py")
    become(command, arguments)


def checked_environment(arguments: argparse.Namespace) -> dict[str, str]:
    """An environment that switches vllm_hijack on as the options say."""
    settings, choice = options.settings(arguments), "off"
    if settings.profile != "off":
        # A mistake is reported now, in one line, and not later in the command's traceback.
        packs = load_packs()
        plan = plan_for(settings, packs)
        if plan.problems:
            raise PatchError("\n".join(plan.problems))
        choice = lasting_choice(settings, plan.profile, packs)
    return {**options.environment(arguments), PROFILE: choice}


def become(command: list[str], arguments: argparse.Namespace) -> NoReturn:
    """Replace this process with the command, so that signals and the exit status are its own."""
    environment = checked_environment(arguments)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise HijackError(f"Can't run {command[0]!r}: {cause}. Check its name and PATH.") from None
