"""A tool's arguments, in the formats that write each of them by itself."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving.structured import schemas
from vllm_hijack.serving.structured.grammar import Grammar

_JSON_WORDS = {"true": True, "false": False, "null": None}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES.update({list: "array", dict: "object"})


class Tool(NamedTuple):
    parameters: schemas.Schema
    strict: bool = False

    @property
    def enforced(self) -> schemas.Schema:
        return self.parameters if self.strict else schemas.OBJECT

    def schema_of(self, key: str) -> schemas.Schema:
        root = self.parameters
        return schemas.resolved(schemas.part(schemas.resolved(root, root), "properties", key), root)

    def takes_text(self, key: str) -> bool:
        """Whether this is written as bare text. A strict one whose text is limited is JSON."""
        own = self.schema_of(key)
        limited = self.strict and own.keys() & schemas.KEYWORDS - {"type", "enum", "const"}
        return _types(own, self.parameters) == {"string"} and not limited

    def to_json(self, key: str, written: str) -> str:
        """An argument's JSON, where a string may have been written without its quotes."""
        found = to_json(written)
        types = set() if self.strict else _types(self.schema_of(key), self.parameters)
        if "string" in types:
            others = types - {"string"} | ({"integer"} if "number" in types else set())
            if _TYPES[type(json.loads(found))] not in others:
                return dumps(written)
        return found


Tools = Mapping[str, Tool]
UNKNOWN = Tool({})


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def loads(text: str) -> Any:
    """The value of this JSON, or `...` if it is none."""
    try:
        return json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return ...


def to_json(written: str) -> str:
    """JSON for a value that is written as JSON or as Python. Anything else is a string."""
    if loads(written) is not ...:
        return written.strip()
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return dumps(ast.literal_eval(_Words().visit(ast.parse(written.strip(), mode="eval"))))
    return dumps(written)


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _types(schema: schemas.Schema, root: schemas.Schema) -> set[str]:
    found: set[str] = set()
    for own in (schemas.resolved(own, root) for own in (schema, *schemas.branches(schema))):
        found.update(name for name in schemas.listed(own.get("type")) if isinstance(name, str))
        found.update(_TYPES[type(value)] for value in schemas.choices(own))
    return found


def one_by_one(
    grammar: Grammar, name: str, tool: Tool, write: Callable[[str, str], str], separator: str
) -> str:
    """A rule for a strict tool's arguments. `write` makes one's from its key and its JSON's."""
    root = schemas.resolved(tool.parameters, tool.parameters)
    keys = {key: own for key, own in schemas.part(root, "properties").items() if own is not False}
    required = schemas.listed(root.get("required"))
    others = root.keys() & schemas.KEYWORDS - {"type", "properties", "additionalProperties"}
    if all(isinstance(key, str) and key in keys for key in required):
        others.discard("required")
    if others:
        raise UnsupportedError(
            f"The strict tool {name!r} has {min(others)} beside its properties, which this model's "
            "format of tool calls can't enforce. Leave it out, or name the tool in tool_choice."
        )
    first = later = grammar.text("")  # the arguments from here on, with none before and with some
    for key in reversed(keys):
        item = write(key, grammar.schema(schemas.taken_from(tool.parameters, keys[key])))
        skipped = key not in required
        first = grammar.rule(f"{item} {later}", *[first] * skipped)
        later = grammar.rule(f"{separator} {item} {later}", *[later] * skipped)
    return first
