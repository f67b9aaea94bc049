"""The environment variables that steer the layer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

PROFILE = "VLLM_HIJACK_PROFILE"
SKIP = "VLLM_HIJACK_SKIP"


@dataclass(frozen=True)
class Settings:
    profile: str = "auto"
    skip: tuple[str, ...] = ()

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        profile = _unquoted(environment.get(PROFILE, "")) or "auto"
        if profile.lower() in ("auto", "off"):
            profile = profile.lower()
        skip = re.findall(r"[^,\s]+", _unquoted(environment.get(SKIP, "")).lower())
        return cls(profile, tuple(skip))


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
