"""What a request constrains its text to, however the release and the route carry that."""

from __future__ import annotations

from typing import Any, NamedTuple

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import body
from vllm_hijack.serving.structured import schemas

KINDS = ("json", "regex", "choice", "grammar")


class Constraint(NamedTuple):
    #: The request's field that asked for it.
    field: str
    kind: str
    value: Any
    whitespace: str | None = None


def of_request(request: Any) -> Constraint | None:
    """From a chat or a completion. Raises if it asks for two. A named tool leaves no answer."""
    asked = [(f"guided_{kind}", kind, getattr(request, f"guided_{kind}")) for kind in KINDS]
    asked = [own for own in asked if own[2]]
    wanted = request.response_format
    if named := getattr(getattr(request, "tool_choice", None), "function", None):
        function = next(own.function for own in request.tools if own.function.name == named.name)
        asked.append(("tool_choice", "json", arguments_of(function)))
    elif wanted and wanted.type == "json_schema":
        if (schema := getattr(wanted.json_schema, "json_schema", None)) is None:
            raise UnsupportedError("response_format needs json_schema.schema. Add the schema.")
        asked.append(("response_format", "json", schema))
    elif wanted and wanted.type == "json_object" and "json" not in [own[1] for own in asked]:
        asked.append(("response_format", "json", schemas.OBJECT))
    if len(asked) > 1:
        fields = " and ".join(own[0] for own in asked)
        raise UnsupportedError(f"{fields} can't both be followed. Send one of them.")
    return _made(*asked[0], request.guided_whitespace_pattern) if asked else None


def of_options(options: Any) -> Constraint | None:
    """From `GuidedDecodingParams`, or from the `GuidedDecodingRequest` that came before it."""
    given = {name.removeprefix("guided_"): value for name, value in vars(options).items()}
    for kind in KINDS:
        if given[kind] or given[kind] == {}:
            return _made(f"guided_{kind}", kind, given[kind], given["whitespace_pattern"])
    if given["json_object"]:
        return Constraint("response_format", "json", schemas.OBJECT, given["whitespace_pattern"])
    return None


def arguments_of(function: Any) -> schemas.Schema:
    """The schema of a tool's arguments. One that states none takes none."""
    given = function.parameters or {"properties": {}}
    return given if "$ref" in given else {**schemas.OBJECT, **given}


def _made(field: str, kind: str, value: Any, whitespace: str | None) -> Constraint:
    if kind == "json":
        if isinstance(value, str):
            value = body.parse(value, field)
        elif hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        if not isinstance(value, dict):
            raise UnsupportedError(f"{field} must be a JSON schema, which is an object.")
    return Constraint(field, kind, value, whitespace)
