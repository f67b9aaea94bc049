"""Use a pack from its folder, without installing it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_hijack.core.errors import HijackError
from vllm_hijack.core.packs import GROUP
from vllm_hijack.core.toml_file import TomlFile


@contextmanager
def with_pack(folder: Path, environment: dict[str, str]) -> Iterator[dict[str, str]]:
    """The environment in which Python finds the pack as if it were installed."""
    project = folder / "pyproject.toml"
    data = TomlFile(project).data if project.is_file() else {}
    entries = data.get("project", {}).get("entry-points", {}).get(GROUP)
    if not (entries and isinstance(entries, dict)):
        raise HijackError(
            f"{folder} is no pack: it has no pyproject.toml with entry points in {GROUP}. Give the "
            "folder that `vllm-hijack port` wrote."
        )
    with tempfile.TemporaryDirectory() as site:
        info = Path(site, "uninstalled_pack-0.dist-info")
        info.mkdir()
        (info / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: uninstalled-pack\nVersion: 0\n"
        )
        lines = [f"pack{index} = {module}" for index, module in enumerate(entries.values())]
        (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *lines]))
        Path(site, "pack").symlink_to(folder.resolve())  # its own path may hold a colon
        path = filter(None, (str(Path(site, "pack")), site, environment.get("PYTHONPATH")))
        yield {**environment, "PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
