"""Today's OpenAI request fields, in the terms of vLLM 0.6.

A field is honoured, left out where it can't change the answer, or refused by name. vLLM itself
refuses by name any that is left and that it doesn't know.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from vllm_hijack.core import settings
from vllm_hijack.core.errors import UnsupportedError

Body = dict[str, Any]

_BOOKKEEPING = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
)
# Values that ask for what happens anyway.
_DEFAULTS = {"modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium"}
# Arguments of the tokenizer's method, not variables of a template. Some can stall the server.
_NOT_VARIABLES = {"max_length", "padding", "tokenize", "tokenizer_kwargs", "truncation"}


def translate(body: Body, known: Collection[str]) -> None:
    """Rewrite a chat or completion request in place. `known` has the fields of vLLM's class."""
    for name, value in list(body.items()):
        harmless = value is None or name in _BOOKKEEPING or value == _DEFAULTS.get(name)
        if name not in known and harmless:
            del body[name]
    if "max_completion_tokens" in body and "max_completion_tokens" not in known:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if isinstance(body.get("stream_options"), dict):
        body["stream_options"].pop("include_obfuscation", None)
    if "tools" in known:
        _tools(body)
        _templates(body)


def translate_messages(body: Body, template: str) -> None:
    if body["messages"] == []:
        raise UnsupportedError("messages is empty. Send at least one.")
    for message in _dicts(body.get("messages")):
        # A client that sends our own reply back fills in every field that it knows.
        for name in [n for n, value in message.items() if value is None and n != "content"]:
            del message[name]
        if message.get("role") == "developer" and "developer" not in template:
            message["role"] = "system"


def _tools(body: Body) -> None:
    tools, choice = body.get("tools"), body.get("tool_choice")
    if choice is None:
        body.pop("tool_choice", None)
    if choice == "none" or (not tools and choice in (None, "auto")):
        body.pop("tools", None)
        body.pop("tool_choice", None)
        return
    functions = _dicts([tool.get("function") for tool in _dicts(tools)])
    if choice == "required":
        if len(functions) != 1:
            raise UnsupportedError(
                'tool_choice="required" works with exactly one tool. Name the tool, or use "auto".'
            )
        body["tool_choice"] = {"type": "function", "function": {"name": functions[0].get("name")}}
    named = isinstance(body.get("tool_choice"), dict)
    for function in functions:
        # A named tool's arguments are always generated to its schema.
        if function.pop("strict", None) and not named:
            raise UnsupportedError(
                "A tool's strict=true can't be enforced under tool_choice=\"auto\". Name the tool, "
                "or leave strict out."
            )
        if named and not function.get("parameters"):
            function["parameters"] = {"type": "object", "properties": {}}


def _templates(body: Body) -> None:
    for name in ("chat_template", "chat_template_kwargs"):
        if body.get(name) and settings.is_on(settings.STRICT):
            raise UnsupportedError(
                f"This server takes no {name} from a request: {settings.STRICT}."
            )
    for given in _dicts([body.get("chat_template_kwargs")]):
        for name in given:
            if name in _NOT_VARIABLES or name.startswith("return_"):
                raise UnsupportedError(f"chat_template_kwargs.{name} is no variable of a template.")


def _dicts(items: Any) -> list[Body]:
    """The objects in what should be a list of them. vLLM's validation reports anything else."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
