"""What the layer takes for granted of vLLM, checked against one release's source files."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from vllm_hijack.core.plan import check
from vllm_hijack.core.record import Patch
from vllm_hijack.core.source import Sources

_OWN = Path(__file__).parents[1]


def misfits(patches: Iterable[Patch], release: str, sources: Sources) -> Iterator[str]:
    """Each target that is not as its patch expects, whatever capabilities the patch needs."""
    for patch in patches:
        if patch.excuse(release):
            continue
        for place in patch.on(release).places:
            decision = check(replace(patch, places=(place,)), sources)
            if decision.mismatch:
                yield f"{patch.id}: {decision.reason}"


def lost_imports(sources: Sources, package: Path = _OWN) -> Iterator[str]:
    """Each name that the layer imports from vLLM and this release lacks.

    `compat` is exempt: it is the one place that may import what only some releases have.
    """
    for path in sorted(package.rglob("*.py")):
        if path.parent.name == "compat":
            continue
        for node in ast.walk(sources.parse(path)):
            if isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "vllm":
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    if not _exists(name, sources):
                        yield f"{path.relative_to(package.parent)}:{node.lineno} imports {name}"


def _exists(name: str, sources: Sources) -> bool:
    _, path, rest = sources.locate(name)
    if len(rest) != 1:
        return not rest
    for node in ast.walk(sources.parse(path)):
        if isinstance(node, ast.alias) and (node.asname or node.name) in (rest[0], "*"):
            return True
    try:
        sources.find(name)
    except LookupError:
        return False
    return True
