"""Show what vllm_hijack would need in order to support a vLLM release. Nothing of it is run."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

import vllm_hijack_patches
from vllm_hijack.compat import drift, release
from vllm_hijack.core.source import Sources


def unpack(version: str) -> Path:
    """The folder that holds this release from PyPI, beside the development environment."""
    folder = Path(sys.prefix).with_name(f"vllm-{Version(version)}")
    if not (folder / ".installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
        # A source distribution would run its build script.
        wheel = ["--no-deps", "--only-binary=:all:", f"vllm=={Version(version)}"]
        subprocess.run([*pip, "--target", str(folder), *wheel], check=True)
        (folder / ".installed").touch()
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="a version on PyPI, or the folder that holds a vllm package")
    wanted = parser.parse_args().vllm
    try:
        folder = Path(wanted) if Path(wanted, "vllm/__init__.py").is_file() else unpack(wanted)
    except (InvalidVersion, subprocess.CalledProcessError):
        parser.error(f"{wanted!r} is neither a wheel on PyPI nor a folder with vllm/__init__.py")
    found, sources = release.release_at(folder / "vllm"), Sources(folder)
    needs = [
        *drift.misfits(vllm_hijack_patches.PATCHES, found or release.SUPPORTED[0], sources),
        *drift.lost_imports(sources),
        *drift.lost_overrides(vllm_hijack_patches.PATCHES, sources, Sources()),
    ]
    if found not in release.SUPPORTED:
        needs.insert(0, "vllm_hijack/compat/release.py: landmarks for it and for the next release")
    print(f"The code of {wanted} reads as {found or 'older than any supported release'}.")
    for need in needs:
        print(f"- {need.replace(f'{folder}/', '')}")
    print(f"{len(needs)} things to fix." if needs else "Every patch and import fits.")
    return 1 if needs else 0


if __name__ == "__main__":
    sys.exit(main())
