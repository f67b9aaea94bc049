"""Folders that look like installed distributions, to put on a child's path."""

import shutil
import textwrap
from importlib.util import find_spec
from pathlib import Path


def add_metadata(site, name, version, entry_points=""):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    return site


def add_pack(site, name, source):
    add_metadata(site, name, "1.0", f"[vllm_hijack.patches]\n{name} = {name}\n")
    header = "from pathlib import Path\nfrom vllm_hijack import Capability, patch\n"
    (site / f"{name}.py").write_text(header + textwrap.dedent(source))
    return site


def add_fork(site, edits=()):
    """Copy the real vLLM's source, and make each edit `(file, old, new)`."""
    real = Path(find_spec("vllm").origin).parent
    shutil.copytree(real, site / "vllm", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file, old, new in edits:
        path = site / "vllm" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return site
