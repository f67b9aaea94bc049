"""Read a small TOML file however it was saved, and say where in it a mistake lies."""

from __future__ import annotations

import codecs
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import ProfileError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 64 * 1024
MAX_NESTING = 16

_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*''', re.DOTALL
)
# What a copy from a web page or a word processor leaves between the tokens.
_ODD_SPACES = {0xA0: " ", 0x202F: " ", 0x3000: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = re.sub(r"\r+\n|\r", "\n", self._decode(self._read())).translate(_ODD_SPACES)
        self._check_nesting()
        try:
            self.data: dict[str, Any] = tomllib.loads(self._text)
        except ValueError as error:
            curly = re.search("[\u2018\u2019\u201c\u201d]", _STRING_OR_COMMENT.sub("", self._text))
            hint = "Replace the curly quotes with straight ones." if curly else "Fix that line."
            raise ProfileError(f"{path}: not valid TOML: {str(error)[:200]}. {hint}") from None

    def error(self, keys: Sequence[str], message: str) -> ProfileError:
        """An error about the value at `keys`, with the line that names it."""
        text = _STRING_OR_COMMENT.sub(lambda m: "" if m[0][0] == "#" else m[0], self._text)
        offset = 0
        for key in keys:
            named = re.compile(rf"""(?<![\w-]){re.escape(key)}["']?[ \t]*[=.\]]""")
            if found := named.search(text, offset):
                offset = found.start()
        line = text.count("\n", 0, offset) + 1
        return ProfileError(f"{self.path}:{line}: {message}")

    def _read(self) -> bytes:
        try:
            if not self.path.is_file():  # reading a pipe or a device might never end
                cause = "is not a file" if self.path.exists() else "does not exist"
                raise ProfileError(f"The profile {self.path} {cause}. Give a TOML file's path.")
            with self.path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            where = str(self.path)[:200]
            raise ProfileError(f"The profile {where} can't be read: {error.strerror}.") from None
        if len(raw) > MAX_BYTES:
            raise ProfileError(
                f"{self.path}: too large; the limit for a profile is {MAX_BYTES // 1024} KiB. "
                "Check that this is the file you meant."
            )
        return raw

    @staticmethod
    def _decode(raw: bytes) -> str:
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return raw.decode("utf-16", errors="replace")
        try:
            return raw.decode("utf-8-sig")
        except UnicodeDecodeError:  # Notepad's "ANSI"
            return raw.decode("cp1252", errors="replace")

    def _check_nesting(self) -> None:
        # Before parsing: the parser recurses on brackets, and is quadratic in a key's dots.
        bare = _STRING_OR_COMMENT.sub(lambda m: "s" + "\n" * m[0].count("\n"), self._text)
        depth = 0
        for number, line in enumerate(bare.split("\n"), 1):
            deepest = max(part.count(".") for part in line.split(","))
            for bracket in re.findall(r"[\[\]{}]", line):
                depth += 1 if bracket in "[{" else -1
                deepest = max(deepest, depth)
            if deepest > MAX_NESTING:
                raise ProfileError(
                    f"{self.path}:{number}: nested more than {MAX_NESTING} deep. "
                    "No key of a profile needs more than three levels."
                )
