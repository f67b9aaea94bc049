"""Arguments that the engine of a later vLLM takes."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around
from vllm_hijack.compat import arguments

_MODULE = "vllm.engine.arg_utils"

later = around(
    "config.later_arguments",
    (f"{_MODULE}.EngineArgs", f"{_MODULE}.AsyncEngineArgs"),
    expect=[""],  # a dataclass has no constructor in its source
    outside="serving.structured_outputs",
    reason="""Backport `task`, `override_pooler_config`, `allowed_local_media_path` and
    `allowed_media_domains`, with their flags.""",
)(arguments.init)


@later.also(f"{_MODULE}.EngineArgs.add_cli_args")
def add_flags(original: Any, parser: Any) -> Any:
    arguments.add_flags(parser := original(parser))
    return parser


@later.also(f"{_MODULE}.EngineArgs.from_cli_args")
def take_flags(original: Any, cls: Any, args: Any) -> Any:
    arguments.take_flags(made := original(cls, args), args)
    return made
