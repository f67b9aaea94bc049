"""A hardware profile, as the rest of the layer sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_hijack.core.capability import Capability

DTYPES = ("float32", "bfloat16", "float16")
EVIDENCE = ("real-weights", "tiny-weights", "simulated", "not-run")


@dataclass(frozen=True)
class Device:
    """The `[device]` table. An empty `type` leaves the choice of device to vLLM."""

    type: str = ""
    modules: list[str] = field(default_factory=list)
    distributed_backend: str = "gloo"
    ray_resource: str = "CPU"
    worker: str = ""


@dataclass(frozen=True)
class Detect:
    """The `[detect]` table. Any one sign shows the device; with none listed, it is always there."""

    files: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    builds: list[str] = field(default_factory=list)
    unless_builds: list[str] = field(default_factory=list)
    #: `auto` takes the highest that is present, and never a profile without one.
    priority: int | None = None

    @property
    def signs(self) -> list[str]:
        builds = [f"vLLM built for {'/'.join(self.builds)}"] if self.builds else []
        return [*self.files, *self.modules, *builds]


@dataclass(frozen=True)
class Limits:
    dtypes: list[str] = field(default_factory=lambda: list(DTYPES))


@dataclass(frozen=True)
class Defaults:
    #: What `dtype="auto"` means, by the checkpoint's dtype. vLLM decides for those not listed.
    dtype: dict[str, str] = field(default_factory=dict)
    kv_cache_share: float = 0.5


@dataclass(frozen=True)
class Profile:
    """A profile file, merged with those that it extends."""

    name: str
    path: str = ""
    description: str = ""
    evidence: str = "not-run"
    capabilities: dict[str, bool] = field(default_factory=dict)
    device: Device = field(default_factory=Device)
    detect: Detect = field(default_factory=Detect)
    limits: Limits = field(default_factory=Limits)
    defaults: Defaults = field(default_factory=Defaults)

    def supports(self, capability: Capability) -> bool:
        return self.capabilities.get(capability.name, False)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Profile:
        """The inverse of `dataclasses.asdict`. Tables and keys may be missing."""
        tables = {"device": Device, "detect": Detect, "limits": Limits, "defaults": Defaults}
        return cls(**{**data, **{key: kind(**data.get(key, {})) for key, kind in tables.items()}})
