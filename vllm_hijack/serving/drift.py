"""Import the guided-decoding packages that vLLM pins, beside what has moved on around them."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest import mock

from vllm_hijack.core.errors import UnsupportedError

CACHE_BYTES = 1 << 30


def prepare(backend: str, grammar: bool = False) -> None:
    """Make vLLM's imports of this backend work. Grammars are outlines', whatever the backend."""
    try:
        if backend == "lm-format-enforcer":
            _import_enforcer()
        if backend == "outlines" or grammar:
            _import_outlines()
    except ImportError as error:
        raise UnsupportedError(
            f"Guided decoding on {backend} can't be imported: {error}. See `vllm-hijack doctor`."
        ) from error


@cache
def _import_outlines() -> None:
    stand_ins = {} if "outlines" in sys.modules else _stand_ins()
    sys.modules.update(stand_ins)
    try:
        disk = importlib.import_module("outlines").get_cache()
    finally:
        for name in stand_ins:
            del sys.modules[name]
    # It is made with no bound, and every new schema from any client adds to it.
    disk.reset("size_limit", CACHE_BYTES)
    disk.reset("eviction_policy", "least-recently-stored")
    disk.reset("cull_limit", 10)


def _stand_ins() -> dict[str, ModuleType]:
    """What outlines imports for features that vLLM never uses, where that is missing or broken."""
    wanted: dict[str, dict[str, Any]] = {}
    # Asked, not tried: the name now holds a stranger's package, which has no such module.
    if not find_spec("pyairports"):
        wanted.update({"pyairports": {}, "pyairports.airports": {"AIRPORT_LIST": []}})
    try:
        importlib.import_module("datasets.fingerprint")
    except Exception:  # it breaks with pyarrow, in a new way every few releases
        wanted.update({"datasets": {}, "datasets.fingerprint": {"Hasher": None}})
    modules = {name: ModuleType(name) for name in wanted}
    for name, members in wanted.items():
        vars(modules[name]).update(members)
    return modules


@cache
def _import_enforcer() -> None:
    from transformers.generation import logits_process

    # transformers merged the two classes. Only the enforcer's own `generate` subclasses this one.
    warper = getattr(logits_process, "LogitsWarper", logits_process.LogitsProcessor)
    with mock.patch.object(logits_process, "LogitsWarper", warper, create=True):
        importlib.import_module("lmformatenforcer.integrations.vllm")
