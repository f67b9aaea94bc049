"""Which device is here. Detection reads local files, and imports no device's SDK."""

from __future__ import annotations

import glob
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Callable

from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import ProfileError
from vllm_hijack.core.profile import Detect, Profile


@dataclass(frozen=True)
class Presence:
    present: bool
    why: str
    #: The chip is in the machine, but out of this process's reach.
    unreachable: bool = False


def look_for(profile: Profile, label: str, root: Path = Path("/")) -> Presence:
    """Look for the profile's device. `label` is vLLM's version, as in `0.6.2+rocm614`."""
    detect, build = profile.detect, label.partition("+")[2]
    for word in detect.unless_builds:
        if word in build:
            return Presence(False, f"vLLM is a {word} build")
    sign, identity = next(_signs(profile, build, root), None), next(_identities(detect, root), None)
    if detect.signs and not sign:
        absent = f"found none of: {', '.join(detect.signs)}"
        if not identity:
            return Presence(False, absent)
        cause = "Load its driver, or give this container the device"
        return Presence(False, f"{identity} shows the chip, but {absent}. {cause}", True)
    if detect.identity and not identity:
        return Presence(False, f"{sign}, but for another chip" if sign else "found no such chip")
    found = filter(None, (sign, identity and f"{identity} shows the chip"))
    return Presence(True, ", and ".join(found) or "it needs no special hardware")


def device_nodes(profile: Profile, root: Path = Path("/")) -> list[str]:
    """The files that show the device: one for each that this process can use."""
    return [match for pattern in profile.detect.files for match in _matches(pattern, root)]


def _signs(profile: Profile, build: str, root: Path) -> Iterator[str]:
    yield from (f"found {node}" for node in device_nodes(profile, root))
    yield from (f"vLLM is a {word} build" for word in profile.detect.builds if word in build)
    yield from (f"{name} is installed" for name in profile.detect.modules if is_installed(name))


def is_installed(module: str) -> bool:
    package = module.partition(".")[0]  # to find a submodule, Python would import its package
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def _identities(detect: Detect, root: Path) -> Iterator[str]:
    for entry in detect.identity:
        files = {name: text.lower() for name, text in entry.items() if name != "folder"}
        for folder in _matches(entry["folder"], root):
            if all(fnmatchcase(_text(Path(folder, name)), text) for name, text in files.items()):
                yield folder


def _matches(pattern: str, root: Path) -> list[str]:
    return sorted(glob.glob(glob.escape(str(root)).rstrip("/") + pattern))


def _text(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(256).strip().lower()
    except OSError:  # absent, or for root only
        return ""


def choose(
    profiles: Iterable[Profile],
    label: str,
    root: Path = Path("/"),
    why_no_kernels: Callable[[], str | None] = lambda: None,
) -> tuple[Profile, str]:
    """What `auto` means here: the present profile of highest priority, and why.

    `why_no_kernels` says why vLLM's compiled kernels don't run on the GPU. It may take seconds.
    """
    ranked = [(-p.detect.priority, p.name, p) for p in profiles if p.detect.priority is not None]
    passed_over: list[str] = []
    for _, name, profile in sorted(ranked, key=lambda entry: entry[:2]):
        presence = look_for(profile, label, root)
        if profile.supports(Capability.CUDA_RUNTIME):  # never in place of kernels that work
            if presence.present and (why := why_no_kernels()):
                return profile, f"detected: {presence.why}, but {why}"
        elif presence.present:
            others = f"; no sign of {', '.join(passed_over)}" if passed_over else ""
            return profile, f"detected: {presence.why}{others}"
        else:
            passed_over.append(name)
    raise ProfileError("No profile fits this machine. Name one in VLLM_HIJACK_PROFILE.")
