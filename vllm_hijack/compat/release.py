"""Identify the installed vLLM from its files. The label is a hint: vendors' labels mislead."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.source import package_file

# For each release: files that it was the first to have, and files that the next one added.
_LANDMARKS = {
    "0.6.2": (
        ("engine/multiprocessing/engine.py", "model_executor/models/mllama.py"),
        ("model_executor/models/registry.py",),
    ),
}
SUPPORTED = tuple(_LANDMARKS)


@dataclass(frozen=True)
class Installation:
    #: The upstream release that the code is.
    release: str
    #: The version in the distribution's metadata. `vllm.__version__` is wrong in PyPI's wheel.
    label: str
    path: Path


def identify() -> Installation:
    """Raises UnsupportedError, saying what was found, unless a supported vLLM is installed."""
    mend = (
        f"vllm-hijack supports vLLM {', '.join(SUPPORTED)}: run `pip install '.[vllm062]'` in "
        "its checkout, or switch the layer off with VLLM_HIJACK_PROFILE=off."
    )
    try:
        path = package_file("vllm").parent
    except LookupError as error:
        raise UnsupportedError(f"Found no vLLM: {error}. {mend}") from None
    for release, (own, later) in _LANDMARKS.items():
        if all((path / f).exists() for f in own) and not any((path / f).exists() for f in later):
            return Installation(release, label(), path)
    raise UnsupportedError(
        f"Found vLLM {label() or 'with no version'} at {path}, whose code is not that of a "
        f"supported release. {mend}"
    )


def label() -> str:
    """vLLM's version as its metadata gives it, or nothing."""
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return ""
