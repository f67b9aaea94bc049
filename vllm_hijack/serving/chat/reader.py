"""Read a model's text as it arrives. The result doesn't depend on where the text is cut.

A parser is a generator over a `Reader`, and yields whenever it needs more text to decide.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import Callable, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], None]
Kind = Literal["reasoning", "content", "call", "arguments"]
BLANK = " \t\r\n"


class Piece(NamedTuple):
    #: A `call` has a tool's whole name, and the `arguments` that follow are that call's.
    kind: Kind
    text: str


class Reader:
    def __init__(self) -> None:
        self.text, self.ended = "", False
        #: How much has been read. A parser may set it back over text of which it has said nothing.
        self.at = 0
        self.pieces: list[Piece] = []

    def say(self, kind: Kind, text: str) -> None:
        if text:
            # An escape in the model's text may have given half of a surrogate pair.
            self.pieces.append(Piece(kind, text.encode(errors="replace").decode()))

    def saying(self, kind: Kind) -> Sink:
        return lambda text: self.say(kind, text)

    def peek(self) -> Wait[str]:
        """The next character, which is empty at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, *options: str) -> Wait[str]:
        """Read whichever of these comes next, if any. None of them may begin with another."""
        while True:
            for option in options:
                if self.text.startswith(option, self.at):
                    self.at += len(option)
                    return option
            begun = (own.startswith(self.text[self.at : self.at + len(own)]) for own in options)
            if self.ended or not any(begun):
                return ""
            yield

    def skip(self, characters: str = BLANK) -> Wait[str]:
        start = self.at
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1
        return self.text[start : self.at]

    def word(self) -> Wait[str]:
        start = self.at
        while (yield from self.peek()) not in f"{BLANK}<>()=,":
            self.at += 1
        return self.text[start : self.at]

    def until(self, *markers: str, to: Sink | None = None, trim: str = "") -> Wait[str]:
        """Read up to the first marker, or to the end. Returns the text, and streams it `to`.

        The marker stays unread, and the characters in `trim` are left off the text's end.
        """
        start = said = self.at
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            found = pattern.search(self.text, self.at)
            self.at = found.start() if found else len(self.text) - self._may_begin(markers)
            sure = self.text[said : self.at].rstrip(trim)
            said += len(sure)
            if to:
                to(sure)
            if found or self.ended:
                return self.text[start:said]
            yield

    def value(self, to: Sink | None = None, quotes: str = '"') -> Wait[str]:
        """Read one value of JSON or Python by its brackets and quotes, without judging it."""
        start = said = self.at
        depth, quote, escaped = 0, "", False
        while True:
            if to and self.at == len(self.text):
                to(self.text[said:])
                said = self.at
            character = yield from self.peek()
            # A tag can only mean that the model has left a bracket open.
            if not character or (not quote and character in ("<" if depth else "<,:)]}")):
                break
            self.at += 1
            if quote:
                quote = "" if character == quote and not escaped else quote
                escaped = character == "\\" and not escaped
            elif character in quotes:
                quote = character
            elif character in "([{":
                depth += 1
            elif character in ")]}" and not (depth := depth - 1):
                break
        if to:
            to(self.text[said : self.at])
        return self.text[start : self.at]

    def _may_begin(self, markers: tuple[str, ...]) -> int:
        """How many of the last characters may turn out to be a marker's first."""
        starts = (own[:size] for own in markers for size in range(1, len(own)) if not self.ended)
        return max((len(own) for own in starts if self.text.endswith(own, self.at)), default=0)


def read_content(text: Reader) -> Wait[None]:
    yield from text.until(to=text.saying("content"))
