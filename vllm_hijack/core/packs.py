"""Load the packs that the `vllm_hijack.patches` entry points name, the built-in one included."""

from __future__ import annotations

import importlib
import importlib.metadata
import pkgutil
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from vllm_hijack.core.capability import BUILT_IN, Capability
from vllm_hijack.core.errors import PatchError
from vllm_hijack.core.record import Patch

GROUP = "vllm_hijack.patches"


@dataclass
class Packs:
    """All that the installed packs bring."""

    patches: list[Patch] = field(default_factory=list)
    capabilities: dict[str, Capability] = field(default_factory=dict)
    profiles: dict[str, Path] = field(default_factory=dict)
    #: By architecture: a class, as `module:name`.
    models: dict[str, str] = field(default_factory=dict)
    #: The pack that brought each patch, by id.
    owners: dict[str, str] = field(default_factory=dict)

    def add(self, pack: ModuleType) -> None:
        """Take a module's own patches and capabilities, its `PATCHES`, `PROFILES` and `MODELS`."""
        if not isinstance(pack, ModuleType):
            raise PatchError("its entry point must name a module")
        if getattr(pack.__spec__, "_initializing", False):
            raise PatchError(
                "it imports vLLM before it has declared its patches; import it in them"
            )
        members = _members(pack)
        patches = list(dict.fromkeys(m for m in members if isinstance(m, Patch)))
        for patch in patches:
            if patch.id in self.owners:
                raise PatchError(
                    f"the id {patch.id} is taken by {self.owners[patch.id]}; choose another and "
                    f"declare supersedes={patch.id!r}"
                )
            self.owners[patch.id] = pack.__name__
            self.patches.append(patch)
        for member in [*members, *(need for patch in patches for need in patch.needs)]:
            if isinstance(member, Capability):
                self.capabilities.setdefault(member.name, member)
        if hasattr(pack, "PROFILES"):
            self._add_profiles(Path(pack.PROFILES))
        for name, target in getattr(pack, "MODELS", {}).items():
            if not (isinstance(target, str) and re.fullmatch(r"[\w.]+:\w+", target)):
                raise PatchError(f"its MODELS must name {name}'s class as 'module:Class'")
            if self.models.setdefault(name, target) != target:
                raise PatchError(f"{name} already has the class {self.models[name]}")

    def _add_profiles(self, folder: Path) -> None:
        if not folder.is_dir():
            raise PatchError(f"its PROFILES folder {folder} does not exist")
        for path in sorted(folder.glob("*.toml")):
            name = path.stem.lower()
            if name in ("auto", "off") or name in self.profiles:
                raise PatchError(f"the profile name {name!r} is taken; rename {path}")
            self.profiles[name] = path


def load_packs() -> Packs:
    modules = {
        entry.value: entry
        for distribution in importlib.metadata.distributions()
        for entry in distribution.entry_points
        if entry.group == GROUP
    }
    if "vllm_hijack_patches" not in modules:
        raise PatchError(
            "The built-in patches are not registered, because vllm-hijack is not installed. "
            "Run `pip install .` in its checkout; a place on PYTHONPATH is not enough."
        )
    packs = Packs(capabilities={c.name: c for c in BUILT_IN})
    # The built-in pack goes first, so that a clash of names is laid at the other pack's door.
    for name in sorted(modules, key=lambda name: (name != "vllm_hijack_patches", name)):
        try:
            packs.add(modules[name].load())
        except Exception as error:
            raise PatchError(
                f"The pack {name} can't be loaded: {type(error).__name__}: {error}. "
                "Fix or uninstall it."
            ) from error
    return packs


def patches_in(package: str) -> list[Patch]:
    """Import every module beneath `package`, and return the patches that they declare."""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    members = (own for module in found for own in _members(importlib.import_module(module.name)))
    return list(dict.fromkeys(member for member in members if isinstance(member, Patch)))


def _members(module: ModuleType) -> list[object]:
    # The list goes first, since patches stack in the order in which they are found.
    return [*getattr(module, "PATCHES", ()), *vars(module).values()]
