"""Engine arguments of later vLLM, for the releases whose `EngineArgs` lacks them."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

#: For each, what its flag is made with.
_FLAGS: dict[str, dict[str, Any]] = {
    "task": {
        "default": "auto",
        "help": "auto, generate, embed, classify, score or reward. By default the checkpoint says.",
    },
    "override_pooler_config": {
        "type": json.loads,
        "help": 'Pool otherwise than the checkpoint says, as in {"pooling_type": "MEAN"}.',
    },
    "allowed_local_media_path": {
        "default": "",
        "help": "Let requests name images in this folder, by file:// URLs.",
    },
    "allowed_media_domains": {
        "nargs": "+",
        "help": "Fetch media only from these hosts, after every redirect too. By default, any.",
    },
}


def _lacking(kind: Any) -> list[str]:
    declared = {field.name for field in dataclasses.fields(kind)}
    return [name for name in _FLAGS if name not in declared]


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    for name in _lacking(self):
        setattr(self, name, kwargs.pop(name, _FLAGS[name].get("default")))
    original(self, *args, **kwargs)


def add_flags(parser: argparse.ArgumentParser) -> None:
    present = {action.dest: action for action in parser._actions}
    for name, options in _FLAGS.items():
        if name not in present:
            parser.add_argument(f"--{name.replace('_', '-')}", **options)
        elif name == "task":  # 0.6.4 knows fewer of them
            present[name].choices, present[name].help = None, options["help"]


def take_flags(arguments: Any, parsed: argparse.Namespace) -> None:
    for name in vars(parsed).keys() & _lacking(arguments):
        setattr(arguments, name, getattr(parsed, name))
