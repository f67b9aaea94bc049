"""Folders that look like installed distributions, to put on a child's path."""

import shutil
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from support.process import run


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
    shutil.copytree(real, site / "vllm", ignore=shutil.ignore_patterns("*.so"))
    for file, old, new in edits:
        path = site / "vllm" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return site


_TRANSFORMERS = {
    "4.45": ["transformers==4.45.2", "tokenizers==0.20.3"],
    "4.48": ["transformers==4.48.3", "tokenizers==0.21.4"],
    "4.51": ["transformers==4.51.3", "tokenizers==0.21.4"],
    "4.55": ["transformers==4.55.4", "tokenizers==0.21.4"],
    "4.57": ["transformers==4.57.6", "tokenizers==0.22.1"],
    "5.27": ["transformers==5.27.1", "numpy<2"],
    "5": ["transformers>=5,<6"],
}


def other_transformers(release):
    """5 brings all its dependencies, but no torch."""
    alone = [] if release.startswith("5") else ["--no-deps"]
    return beside(f"transformers-{release}", *alone, *_TRANSFORMERS[release])


#: What a current GPU host has. Its transformers 5 runs on a torch that it supports.
_CURRENT = ["torch==2.11.0", "triton==3.6.0", "transformers==5.27.1", "numpy>=2.4"]


def current_python():
    """The Python of an environment that has those, and neither vLLM nor vllm_hijack."""
    return python_with("gpu-host", *_CURRENT)


def judges_python():
    """The same, with sentence-transformers and what transformers needs for images."""
    more = "sentence-transformers==6.3.0", "torchvision==0.26.0", "pillow", "num2words"
    return python_with("judge", *_CURRENT, *more)


def python_with(name, *packages):
    folder = Path(sys.prefix).with_name(name)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".installed").exists():
            run("uv", "venv", "--allow-existing", "--python", sys.executable, folder)
            run("uv", "pip", "install", "--compile-bytecode", "-p", folder, *packages, timeout=3600)
            (folder / ".installed").touch()
    return folder / "bin/python"


def beside(name, *arguments):
    """A folder that pip installs into once, beside the environment."""
    site = Path(sys.prefix).with_name(name)
    with FileLock(f"{site}.lock"):
        if not (site / ".installed").exists():
            run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", site, *arguments)
            (site / ".installed").touch()
    return site


def install(project, folder):
    """Build a copy of the project with pip. Returns the folder to put on a child's path."""
    source, site = shutil.copytree(project, folder / "source"), folder / "site"
    options = ("--no-deps", "--no-build-isolation", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, source)
    return site
