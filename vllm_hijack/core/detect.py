"""Which device is here. Detection reads local files, and imports no device's SDK."""

from __future__ import annotations

import glob
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_hijack.core.errors import ProfileError
from vllm_hijack.core.profile import Profile


@dataclass(frozen=True)
class Presence:
    present: bool
    why: str


def look_for(profile: Profile, label: str, root: Path = Path("/")) -> Presence:
    """Look for the profile's device. `label` is vLLM's version, as in `0.6.2+rocm614`."""
    detect, build = profile.detect, label.partition("+")[2]
    for word in detect.unless_builds:
        if word in build:
            return Presence(False, f"vLLM is a {word} build")
    for pattern in detect.files:
        for match in sorted(glob.glob(glob.escape(str(root)).rstrip("/") + pattern)):
            return Presence(True, f"found {match}")
    for word in detect.builds:
        if word in build:
            return Presence(True, f"vLLM is a {word} build")
    for module in detect.modules:
        if sys.modules.get(module) or importlib.util.find_spec(module):
            return Presence(True, f"{module} is installed")
    if detect.signs:
        return Presence(False, f"found none of: {', '.join(detect.signs)}")
    return Presence(True, "it needs no special hardware")


def choose(profiles: Iterable[Profile], label: str, root: Path = Path("/")) -> tuple[Profile, str]:
    """What `auto` means here: the present profile of highest priority, and why."""
    ranked = [(-p.detect.priority, p.name, p) for p in profiles if p.detect.priority is not None]
    passed_over: list[str] = []
    for _, name, profile in sorted(ranked, key=lambda entry: entry[:2]):
        presence = look_for(profile, label, root)
        if presence.present:
            others = f"; no sign of {' or '.join(passed_over)}" if passed_over else ""
            return profile, f"detected: {presence.why}{others}"
        passed_over.append(name)
    raise ProfileError("No profile fits this machine. Name one in VLLM_HIJACK_PROFILE.")
