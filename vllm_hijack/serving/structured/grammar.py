"""Put a grammar for llguidance together. A client's text goes in only as a literal or as a part."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving.structured import schemas
from vllm_hijack.serving.structured.constraint import Constraint

MAX_CHARACTERS = 1 << 22
ANY = "ANY"
SPACE = "SPACE?"
_TERMINALS = ["ANY: /(?s:.*)/", "BLANK: /[ \\t\\r\\n]*/", "SPACE: /[ \\n]/"]


class Grammar:
    """Each method returns an expression, for use in the rules that follow."""

    def __init__(self, field: str, whitespace: str | None) -> None:
        self.field, self._characters = field, 0
        self._rules, self._parts = [*_TERMINALS], list[dict[str, Any]]()
        # With no limit on blanks, a small model may write them until its tokens run out.
        pattern = " " if whitespace is None else whitespace
        self._spacing = (
            {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
        )

    def text(self, literal: str) -> str:
        return self._counted(json.dumps(literal))

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * lazy}: {' | '.join(alternatives)}")
        return name

    def through(self, marker: str) -> str:
        """Any text, up to the marker's first end."""
        return self.rule(f"{ANY} {self.text(marker)}", lazy=True)

    def unless(self, *starts: str) -> str:
        """Any text that begins with none of these, after any blanks."""
        return self._all_but(f"BLANK ({' | '.join(map(self.text, filter(None, starts)))}) {ANY}")

    def after_blanks(self, literal: str) -> str:
        """As one terminal, which `unless` can't take the first half of."""
        return self._terminal(f"/\\n{{0,2}}/ {self.text(literal)}")

    def without(self, marker: str) -> str:
        return self._all_but(f"{ANY} {self.text(marker)} {ANY}")

    def schema(self, schema: schemas.Schema) -> str:
        options = {**self._spacing, **schemas.part(schema, "x-guidance")}
        return self._part(json_schema={**schemas.closed(schema), "x-guidance": options})

    def constraint(self, wanted: Constraint) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        if wanted.kind == "json":
            return self.schema(wanted.value)
        if wanted.kind == "choice":
            return self.rule(*(self.text(str(choice)) for choice in wanted.value))
        if wanted.kind == "regex":
            # As on vLLM's own backends, `\d`, `\w` and `\s` are ASCII.
            return self._part(lark_grammar=f"start: /{regex_to_lark(wanted.value, 'dws')}/")
        lark = self._counted(wanted.value)
        with suppress(Exception):  # if it is no GBNF, let the errors be Lark's
            lark = gbnf_to_lark.any_to_lark(lark)
        return self._part(lark_grammar=lark)

    def finish(self, start: str) -> str:
        top = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [top, *self._parts]})

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise UnsupportedError(
                f"{self.field} has over {MAX_CHARACTERS} characters. Shorten it."
            )
        return text

    def _all_but(self, terminal: str) -> str:
        return self._terminal(f"{ANY} & ~({terminal})")

    def _terminal(self, definition: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {definition}")
        return name

    def _part(self, **definition: Any) -> str:
        name = f"part{len(self._parts)}"
        self._counted(json.dumps(definition))
        self._parts.append({"name": name, **definition})
        return f"@{name}"
