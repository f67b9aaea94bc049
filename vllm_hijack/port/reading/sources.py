"""Find modelling code on disk, and the things that its names stand for."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from vllm_hijack.core.source import Sources, bindings, package_file
from vllm_hijack.port.reading.known import Unreadable

MAX_BYTES = 2 << 20


@dataclass(frozen=True)
class External:
    """Something of a library's, which is known by its name or not at all."""

    name: str

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Definition:
    """A class, a function, or the statement that gives a module's variable its value."""

    node: Any
    file: File


@dataclass(eq=False)
class File:
    path: Path
    tree: ast.Module = field(init=False)

    def __post_init__(self) -> None:
        try:
            if self.path.stat().st_size > MAX_BYTES:
                raise Unreadable(f"{self.path.name} is over {MAX_BYTES >> 20} MiB")
            self.tree = Sources().parse(self.path)
        except (LookupError, OSError) as error:
            raise Unreadable(str(error)) from None
        for node in self.tree.body:
            if isinstance(node, ast.Assign) and not isinstance(
                node.targets[0], (ast.Name, ast.Tuple)
            ):
                raise Unreadable(f"{self.path.name}:{node.lineno} changes code as it is imported")

    def lookup(self, name: str) -> Definition | External:
        if nodes := list(bindings(self.tree.body, name)):
            return Definition(nodes[-1], self)
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                if (alias.asname or alias.name) == name:
                    if isinstance(node, ast.ImportFrom) and (
                        other := self._beside(node, alias.name)
                    ):
                        return other.lookup(alias.name)
                    return External(
                        f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
                    )
        return External(name)

    def _beside(self, node: ast.ImportFrom, name: str) -> File | None:
        """The file that an import reads, if it is a model's and not the library's."""
        parts = (node.module or "").split(".")
        if node.level == 1 or (node.level == 2 and self.path.parents[1].name == "models"):
            path = self.path.parents[node.level - 1].joinpath(*parts).with_suffix(".py")
            return opened(path) if path.is_file() else None
        if parts[0] == "transformers" and parts[1:2] == ["models"] and len(parts) == 4:
            return opened(_models().joinpath(*parts[2:]).with_suffix(".py"))
        if parts[0] == "transformers" and re.search(r"[a-z\d](Config|Model|ForCausalLM)$", name):
            general = name in ("PretrainedConfig", "PreTrainedConfig", "PreTrainedModel")
            return None if general else in_transformers(name)
        return None


opened = cache(File)


def _models() -> Path:
    return package_file("transformers").parent / "models"


@cache
def in_transformers(name: str) -> File | None:
    """The file of the installed transformers that defines this model or config class."""
    kind = "configuration" if name.endswith("Config") else "modeling"
    for path in sorted(_models().rglob(f"{kind}_*.py")):
        if f"\nclass {name}(".encode() in path.read_bytes():
            return opened(path)
    return None


def class_in(file: File, name: str) -> Definition:
    return Definition(list(bindings(file.tree.body, name))[-1], file)


def classes_of(
    folder: Path, settings: dict[str, Any], architecture: str
) -> tuple[Definition, Definition]:
    """The model's class and its config's: the checkpoint's own, or else those of transformers."""
    own = settings.get("auto_map") if isinstance(settings.get("auto_map"), dict) else {}
    if own and "AutoModelForCausalLM" in own:
        model = _in_checkpoint(folder, own["AutoModelForCausalLM"])
    elif file := in_transformers(architecture):
        model = class_in(file, architecture)
    else:
        raise LookupError(architecture)
    if own and "AutoConfig" in own:
        return model, _in_checkpoint(folder, own["AutoConfig"])
    wanted = f"model_type = {settings.get('model_type')!r}"
    nearby = sorted(model.file.path.parent.glob("configuration_*.py"))
    for path in nearby or sorted(_models().glob("*/configuration_*.py")):
        if wanted in path.read_text(encoding="utf-8").replace('"', "'"):
            for node in opened(path).tree.body:
                if isinstance(node, ast.ClassDef) and wanted in map(ast.unparse, node.body):
                    return model, Definition(node, opened(path))
    raise Unreadable("no config class has its model_type")


def _in_checkpoint(folder: Path, reference: object) -> Definition:
    named = re.fullmatch(r"(\w+)\.(\w+)", str(reference))
    found = named and opened(folder / f"{named[1]}.py").lookup(named[2])
    if not isinstance(found, Definition) or not isinstance(found.node, ast.ClassDef):
        raise Unreadable("its auto_map names a class that is not in its own files")
    return found
