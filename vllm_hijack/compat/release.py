"""Identify the installed vLLM from its files. The label is a hint: vendors' labels mislead."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.source import package_file

# Files that each release added (+) or removed (-), all outside the models and the devices. Most
# of them decide, so that a fork may backport or drop a few and still be known for what it is.
_LANDMARKS = {
    "0.6.2": (
        "+engine/multiprocessing/client.py",
        "+engine/multiprocessing/engine.py",
        "+compilation/backends.py",
        "-entrypoints/openai/rpc/server.py",
        "-triton_utils/sample.py",
    ),
    "0.6.3": (
        "+model_executor/models/registry.py",
        "+model_executor/models/interfaces_base.py",
        "+forward_context.py",
        "+core/placeholder_block_space_manager.py",
        "-core/embedding_model_block_manager.py",
    ),
    "0.6.3.post1": (
        "+core/block_manager.py",
        "-core/block_manager_v1.py",
        "-core/block_manager_v2.py",
    ),
    # 0.6.4 has the same files, and is taken for this.
    "0.6.4.post1": (
        "+core/evictor.py",
        "+logits_process.py",
        "+multimodal/inputs.py",
        "+transformers_utils/detokenizer_utils.py",
        "-_core_ext.py",
    ),
    "0.6.5": (
        "+lora/peft_helper.py",
        "+entrypoints/utils.py",
        "+worker/pooling_model_runner.py",
        "-lora/punica.py",
        "-compilation/levels.py",
    ),
}
#: The last landmarks are there only to know where support ends.
SUPPORTED = tuple(_LANDMARKS)[:-1]


@dataclass(frozen=True)
class Installation:
    #: The upstream release that the code is.
    release: str
    #: The version in the distribution's metadata. `vllm.__version__` is wrong in PyPI's wheel.
    label: str
    path: Path

    @property
    def mislabelled(self) -> bool:
        """The label names another release, or none. A vendor's `+suffix` doesn't count."""
        try:
            labelled = Version(self.label)
        except InvalidVersion:
            return True
        return labelled.is_devrelease or labelled.release != Version(self.release).release


def identify() -> Installation:
    """Raises UnsupportedError, saying what was found, unless a supported vLLM is installed."""
    fix = (
        f"vllm-hijack supports vLLM {', '.join(SUPPORTED)}: install one, as with `pip install "
        "'.[vllm062]'` in its checkout, or switch vllm_hijack off with VLLM_HIJACK_PROFILE=off."
    )
    try:
        path = package_file("vllm").parent
    except LookupError as error:
        raise UnsupportedError(f"Found no vLLM: {error}. {fix}") from None
    release = release_at(path)
    if release in SUPPORTED:
        return Installation(release, label(), path)
    code = f"that of {release} or later" if release else f"older than {SUPPORTED[0]}"
    raise UnsupportedError(
        f"Found vLLM {label() or 'with no version'} at {path}, whose code is {code}, and not "
        f"that of a supported release. {fix}"
    )


def release_at(package: Path) -> str:
    """The last release whose changes the package in this folder has, or nothing."""
    reached = ""
    for release, landmarks in _LANDMARKS.items():
        votes = sum((package / mark[1:]).exists() == (mark[0] == "+") for mark in landmarks)
        if 2 * votes < len(landmarks):
            break
        reached = release
    return reached


def label() -> str:
    """vLLM's version as its metadata gives it, or nothing."""
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return ""
