"""Look into and rearrange JSON schemas. They come from clients, so any part may have any type."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = dict[str, Any]
OBJECT: Schema = {"type": "object"}

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas")
_COMBINERS = ("allOf", "anyOf", "oneOf")
#: A union's tag is among an object's first so many properties, and has at most so many values.
#: Many unions may refer to one object, so the work for each is bounded.
_TAGS, _REQUIRED = 32, 1024
_OF_CONTAINERS = {"properties", "required", "additionalProperties", "items", "prefixItems"}
_NESTED = (
    *_COMBINERS,
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
#: Neither outlines 0.0.46 nor lm-format-enforcer 0.10 takes any notice of these.
_OVERLOOKED = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("uniqueItems", "contains", "unevaluatedItems", "not", "if", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
#: Those that limit a value, as against annotations.
KEYWORDS = {
    *_OVERLOOKED,
    *_NESTED,
    *("$ref", "type", "enum", "const", "properties", "required", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def part(schema: Any, *keys: str) -> Schema:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def branches(schema: Schema) -> list[Schema]:
    return [part(own) for key in _COMBINERS for own in listed(schema.get(key))]


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def resolved(schema: Schema, root: Schema) -> Schema:
    """With the keywords that its `$ref` points to, if that has none of the same."""
    own = {key: value for key, value in schema.items() if key != "$ref"}
    target = _target(schema, root)
    return {**target, **own} if target and not target.keys() & own.keys() & KEYWORDS else schema


def each(schema: Any) -> Iterator[Schema]:
    """This schema and every one within it."""
    if isinstance(schema, dict):
        inner = [own for key in _BY_NAME for own in part(schema, key).values()]
        inner += [own for key in _NESTED for own in listed(schema.get(key))]
        yield schema
        for own in inner:
            yield from each(own)


def closed(given: Schema) -> Schema:
    """With no properties but those that it lists, as outlines has it. Small models make some up."""
    schema = _copy(given)
    for own in each(schema):
        sources = [key for key in ("$ref", *_COMBINERS) if key in own]
        is_mixed = sources and (len(sources) > 1 or {*own} & _OF_CONTAINERS)
        # One part may ask for what another would forbid, or be told from it by that alone.
        if is_mixed or len(listed(own.get("allOf"))) > 1:
            return given
        if "oneOf" in own and not _require_tag(own, schema):
            return given
    for own in each(schema):
        names, required = part(own, "properties"), listed(own.get("required"))
        needs_more = "minProperties" in own or set(map(str, required)) - {*names}
        if "properties" in own and not needs_more:
            own.setdefault("additionalProperties", False)
    return schema


def _require_tag(union: Schema, root: Schema) -> bool:
    """Require the property that tells a `oneOf`'s objects apart, if any. It is then an `anyOf`."""
    options = [_target(own, root) or own for own in branches(union)]
    if not options or any(own.get("type") != "object" for own in options):
        return False
    if any(len(listed(own.get("required"))) > _REQUIRED for own in options):
        return False
    for key in islice(part(options[0], "properties"), _TAGS):
        tags = [choices(part(own, "properties", key)) for own in options]
        if not all(0 < len(own) <= _TAGS for own in tags):
            continue
        every = [tag for own in tags for tag in own]
        if len({tag for tag in every if isinstance(tag, str)}) == len(every):
            for own in options:
                if key not in (required := listed(own.get("required"))):
                    own["required"] = [*required, key]
            union["anyOf"] = union.pop("oneOf")
            union.pop("discriminator", None)  # beside which llguidance follows no recursion
            return True
    return False


def together(named: Mapping[str, Schema]) -> Schema:
    """`$defs` that holds each of these schemas under its name, with every `$ref` still right."""
    defined = {}
    for name, schema in _copy(named).items():
        for own in each(schema):
            if isinstance(pointer := own.get("$ref"), str) and pointer.startswith("#"):
                first, _, rest = pointer[2:].partition("/")
                own["$ref"] = f"#/$defs/{name}" + (
                    f"_{rest}" if first in _DEFINITIONS else pointer[1:]
                )
        # lm-format-enforcer finds a definition only at the top.
        for key in _DEFINITIONS:
            defined.update({f"{name}_{n}": own for n, own in part(schema.pop(key, {})).items()})
        defined[name] = schema
    return {"$defs": defined}


def taken_from(root: Schema, schema: Any) -> Schema:
    """A part of `root` as a schema of its own."""
    if not any("$ref" in own for own in each(schema)):
        return part(schema)
    holder = {**root, "$defs": {**part(root, "$defs"), "": schema}}
    return {**together({"root": holder}), "$ref": "#/$defs/root_"}


def overlooked(schema: Schema, backend: str) -> str | None:
    """A keyword of this schema that output could break on one of vLLM's own backends."""
    for own in each(schema):
        found = _OVERLOOKED & {key for key, value in own.items() if value is not False}
        if backend == "lm-format-enforcer":
            found |= {"format", "prefixItems"} & {*own}
        if "pattern" in own:
            found |= {"minLength", "maxLength"} & {*own}
        if len(listed(own.get("allOf"))) > 1:
            found.add("allOf")
        if "oneOf" in own and "discriminator" not in own and _may_overlap(branches(own)):
            found.add("oneOf")
        if found:
            return min(found)
    return None


def _target(schema: Schema, root: Schema) -> Schema:
    pointer = schema.get("$ref")
    return part(root, *pointer.split("/")[1:]) if isinstance(pointer, str) else {}


def _copy(value: Any) -> Any:
    return json.loads(json.dumps(value))  # in which no part is there twice


def _may_overlap(schemas: list[Schema]) -> bool:
    types = [str(name) for own in schemas for name in listed(own.get("type", [None, None]))]
    return len({name.replace("integer", "number") for name in types}) < len(types)
