"""What today's clients ask of a chat, and vLLM's class for the request has no place for."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.serving.fields import Body, dicts
from vllm_hijack.serving.structured.schemas import part

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")


@dataclass
class Asked:
    #: The names of the strict tools.
    strict: set[str] = field(default_factory=set)
    required: bool = False
    include_reasoning: bool = True
    #: For the chat template.
    variables: dict[str, Any] = field(default_factory=dict)
    #: By the place of an earlier reply, its thought.
    thoughts: dict[int, str] = field(default_factory=dict)
    #: The request's `mm_processor_kwargs`.
    processor_settings: dict[str, Any] | None = None


#: That of the request which is being handled.
ASKED: ContextVar[Asked | None] = ContextVar("asked", default=None)


def take(body: Body, template: str) -> Asked:
    """Take it out of the request, and leave one that vLLM's class accepts."""
    asked = Asked(include_reasoning=body.pop("include_reasoning", True) is not False)
    if part(body, "tool_choice").get("type") == "allowed_tools":
        _keep_allowed(body, part(body, "tool_choice", "allowed_tools"))
    if body.get("tool_choice") == "required":
        if not body.get("tools"):
            raise UnsupportedError('tool_choice="required" needs tools. Send at least one.')
        asked.required, body["tool_choice"] = True, "auto"
    for tool in dicts(body.get("tools")):
        if tool.get("type", "function") != "function":
            raise UnsupportedError(
                f"tools has one of the type {shorten(tool['type'])}. Send only functions."
            )
        tool.pop("cache_control", None)
        if part(tool, "function").pop("strict", None):
            asked.strict.add(_name(tool))
    if (effort := body.pop("reasoning_effort", None)) is not None:
        asked.variables = _variables_for(effort, template)
    return asked


def _name(tool: Body) -> str:
    return str(part(tool, "function").get("name"))


def _keep_allowed(body: Body, allowed: Body) -> None:
    names = set(map(_name, dicts(allowed.get("tools"))))
    tools = [own for own in dicts(body.get("tools")) if _name(own) in names]
    if allowed.get("mode") not in ("auto", "required") or not 0 < len(names) <= len(tools):
        raise UnsupportedError(
            "tool_choice.allowed_tools needs the mode auto or required, and some of the tools."
        )
    body.update(tools=tools, tool_choice=allowed["mode"])


def _variables_for(effort: Any, template: str) -> dict[str, Any]:
    if effort not in _EFFORTS:
        raise UnsupportedError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}.")
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    known = {name: value for name, value in variables.items() if name in template}
    if not known and effort != "none":
        raise UnsupportedError(
            "This model's chat template has no setting for reasoning_effort. Leave it out."
        )
    return known
