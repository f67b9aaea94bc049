"""A checkpoint's text files, as editors save them. Their readers take only plain UTF-8."""

from __future__ import annotations

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import UnsupportedError

LFS_POINTER = b"version https://git-lfs"


def plain_copy(file: str) -> str:
    """The path of a file with this one's text in UTF-8, with no byte-order mark. Mostly its own."""
    path = Path(file)
    if path.suffix not in (".json", ".jinja"):
        return file
    saved = path.read_bytes()
    if saved.startswith(LFS_POINTER):
        raise UnsupportedError(f"{file} is only a Git LFS pointer. Run `git lfs pull`.")
    try:
        plain = saved.decode(json.detect_encoding(saved)).encode()
    except UnicodeError as error:
        raise UnsupportedError(f"{file} can't be read: {error}. Save it as UTF-8.") from None
    if plain == saved:
        return file
    copy = Path(tempfile.mkdtemp(dir=_scratch().name), path.name)
    copy.write_bytes(plain)
    return str(copy)


def read_json(file: str | Path) -> dict[str, Any]:
    try:
        content = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise UnsupportedError(
            f"{file} is not valid JSON: {error}. Fix it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise UnsupportedError(f"{file} must hold one JSON object. Fix it, or download it again.")
    return content


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since a tokenizer remembers where its files were."""
    return tempfile.TemporaryDirectory(prefix="vllm-hijack-")
