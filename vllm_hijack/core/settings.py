"""Every environment variable that steers vllm_hijack, and how each is read."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from vllm_hijack.core.errors import HijackError, UnsupportedError, shorten

PROFILE = "VLLM_HIJACK_PROFILE"
SKIP = "VLLM_HIJACK_SKIP"
STRICT = "VLLM_HIJACK_STRICT"
GENERATION_CONFIG = "VLLM_HIJACK_GENERATION_CONFIG"
GUIDE_SECONDS = "VLLM_HIJACK_GUIDE_SECONDS"
DRAIN_SECONDS = "VLLM_HIJACK_DRAIN_SECONDS"
ROUTE = "VLLM_HIJACK_ROUTE"
ISA = "VLLM_HIJACK_ISA"
HAND_OVER = "VLLM_HIJACK_HAND_OVER"
CONTEXT_BUCKETS = "VLLM_HIJACK_CONTEXT_BUCKETS"
BATCH_BUCKETS = "VLLM_HIJACK_BATCH_BUCKETS"
#: These are vLLM's own, though the last three came in later releases.
CACHE_SPACE = "VLLM_CPU_KVCACHE_SPACE"
STEP_SECONDS = "VLLM_ENGINE_ITERATION_TIMEOUT_S"
IMAGE_PIXELS = "VLLM_MAX_IMAGE_PIXELS"
MEDIA_MIB = "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
MEDIA_REDIRECTS = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"
#: Internal: a driver's whole profile as JSON, for workers that may not have its file.
HANDOVER = "VLLM_HIJACK_HANDOVER"
#: Internal: the server's process id, by which its children know it.
SERVER_PID = "VLLM_HIJACK_SERVER_PID"
_LONGEST = 1024


@dataclass(frozen=True)
class Settings:
    profile: str = "auto"
    skip: tuple[str, ...] = ()
    handed_over: dict[str, Any] | None = None

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        profile = _unquoted(environment.get(PROFILE, "")) or "auto"
        if profile.lower() in ("auto", "off"):
            profile = profile.lower()
        skip = re.findall(r"[^,\s]+", _unquoted(environment.get(SKIP, "")).lower())
        handed_over = json.loads(environment.get(HANDOVER) or "{}")
        # A worker's own child may have been given another profile.
        return cls(
            profile, tuple(skip), handed_over if handed_over.get("path") == profile else None
        )


def is_on(switch: str) -> bool:
    value = _unquoted(os.environ.get(switch, "")).lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise HijackError(f"{switch} must be 1 or 0, not {shorten(value)}.")
    return value in ("1", "true", "yes", "on")


def one_of(variable: str, *words: str) -> str:
    """Which of the words the variable holds. Unset, it holds the first."""
    value = _unquoted(os.environ.get(variable, "")).lower() or words[0]
    if value not in words:
        choices = f"{', '.join(words[:-1])} or {words[-1]}"
        raise UnsupportedError(f"{variable} must be {choices}, not {shorten(value)}.")
    return value


def number(variable: str, unit: str) -> float:
    """The variable's amount, such as 4 or 0.5. Unset, it is 0, which asks for the default."""
    text = _unquoted(os.environ.get(variable, "")) or "0"
    with suppress(ValueError):
        if 0 <= float(text) < 1e18:
            return float(text)
    raise UnsupportedError(f"{variable} must be a number of {unit}, not {shorten(text)}.")


def sizes(variable: str) -> list[int]:
    """A variable's comma-separated whole numbers, in rising order. Unset, it has none."""
    text = _unquoted(os.environ.get(variable, ""))
    parts = re.findall(r"[^,\s]+", text[:_LONGEST].strip("[]"))
    if len(text) > _LONGEST or not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", p) for p in parts):
        raise UnsupportedError(
            f"{variable} must be whole numbers above 0 with commas between, such as 128,512, in "
            f"at most {_LONGEST} characters. It is {shorten(text)}."
        )
    return sorted(set(map(int, parts)))


def _unquoted(value: str) -> str:
    # Docker's --env-file passes quotes on as part of the value.
    return value.strip().strip("\"'").strip()


@contextmanager
def exported(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, then put back each that no one else has changed since."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != values[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
