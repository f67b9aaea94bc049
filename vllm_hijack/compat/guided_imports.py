"""Import the guided-decoding packages that vLLM pins, beside what has moved on around them."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest import mock


def repaired(module: str) -> AbstractContextManager[Any]:
    """What a module of outlines or of lm-format-enforcer needs while it is first imported."""
    return _for_outlines() if module == "outlines" else _for_enforcer()


@contextmanager
def _for_outlines() -> Iterator[None]:
    """Stand in for what it imports for features that vLLM never uses, where that is broken."""
    wanted: dict[str, dict[str, Any]] = {}
    # Asked, not tried: the name now holds a stranger's package, which has no such module.
    if "pyairports" not in sys.modules and not find_spec("pyairports"):
        wanted.update({"pyairports": {}, "pyairports.airports": {"AIRPORT_LIST": []}})
    try:
        importlib.import_module("datasets.fingerprint")
    except Exception:  # it breaks with pyarrow, in a new way every few releases
        wanted.update({"datasets": {}, "datasets.fingerprint": {"Hasher": None}})
    for name, members in wanted.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        yield
    finally:
        for name in wanted:
            del sys.modules[name]


@contextmanager
def _for_enforcer() -> Iterator[None]:
    logits_process = importlib.import_module("transformers.generation.logits_process")
    # transformers merged the two classes. Only the enforcer's own `generate` subclasses this one.
    warper = getattr(logits_process, "LogitsWarper", logits_process.LogitsProcessor)
    former = importlib.import_module("transformers.tokenization_utils")
    base = pkgutil.resolve_name("transformers:PreTrainedTokenizerBase")
    with (
        mock.patch.object(logits_process, "LogitsWarper", warper, create=True),
        mock.patch.object(former, "PreTrainedTokenizerBase", base, create=True),
    ):
        yield
