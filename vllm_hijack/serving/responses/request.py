"""A request for a response, as one for a streamed chat completion."""

from __future__ import annotations

from typing import Any, NoReturn

from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.serving.fields import Body

ROUTE = "/v1/responses"
#: The key of the ASGI scope under which the gate leaves the request as it came.
GIVEN = "hijack_response"
_STORED = ("background", "conversation", "previous_response_id", "prompt", "store")
#: A response has no place for what these would give, or has another name for them.
_OF_CHATS = ("best_of", "echo", "logprobs", "messages", "n", "top_logprobs", "use_beam_search")
#: These change nothing here. A prompt that is too long is refused, and never cut.
_IDLE = ("max_tool_calls", "stream", "stream_options", "truncation")
_TYPES: dict[str, Any] = {
    **{"input": (str, list), "instructions": str, "tools": list, "tool_choice": (str, dict)},
    **{"text": dict, "reasoning": dict, "include": list, "stream": bool},
}


def refuse_stored(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} needs stored state, and this server keeps none. Send the whole conversation in "
        "input, with store=false."
    )


def as_chat(given: Body, default_model: str) -> Body:
    """Any field that this doesn't know is passed on, so vLLM's own work and others are refused."""
    chat = {"model": default_model, **_stated(given)}
    _check(chat)
    for name in (*_STORED, *_OF_CHATS, *_IDLE, "include"):
        chat.pop(name, None)
    instructions, items = chat.pop("instructions", None), chat.pop("input")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for place, item in enumerate(items):
        try:
            _add(messages, item)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else "has the wrong shape"
            raise UnsupportedError(f"input[{place}] {cause}. Correct it.") from None
    text, choice = chat.pop("text", {}), chat.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = {"mode": choice.get("mode"), "tools": _tools(choice.get("tools"))}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
    elif isinstance(choice, dict):
        [choice] = _tools([choice])
    own = {
        "messages": messages,
        "tools": _tools(chat.get("tools")),
        "tool_choice": choice,
        "max_tokens": chat.pop("max_output_tokens", None),
        "response_format": _format(text.get("format")),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": chat.pop("reasoning", {}).get("effort"),
    }
    return {**chat, **_stated(own), "stream": True, "stream_options": {"include_usage": True}}


def _stated(body: Body) -> Body:
    return {name: value for name, value in body.items() if value is not None}


def _check(given: Body) -> None:
    for name in filter(given.get, _STORED):
        refuse_stored(name)
    for name in filter(given.get, _OF_CHATS):
        raise UnsupportedError(f"{ROUTE} takes no {name}. Use /v1/chat/completions.")
    for name, kinds in _TYPES.items():
        if name in given and not isinstance(given[name], kinds):
            raise UnsupportedError(f"{name} has the wrong type, {type(given[name]).__name__}.")
    if not given.get("input"):
        raise UnsupportedError("input is missing or empty. Send text, or a list of items.")
    if "message.output_text.logprobs" in given.get("include", ()):
        raise UnsupportedError("include can't have logprobs. Use /v1/chat/completions.")


def _add(messages: list[Body], item: Body) -> None:
    kind = item.get("type") or ("item_reference" if {*item} == {"id"} else "message")
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _content(item["content"])})
    elif kind == "message":
        _reply(messages, "content")["content"] = _content(item["content"])
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        thought = "\n".join(own["text"] for own in parts)
        _reply(messages, "reasoning", "content", "tool_calls")["reasoning"] = thought
    elif kind == "function_call":
        function = {"name": item["name"], "arguments": item.get("arguments")}
        call = {"id": item["call_id"], "function": function}
        _reply(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = _content(item["output"])
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
    elif kind == "item_reference":
        refuse_stored("An item_reference")
    else:
        raise UnsupportedError(f"input has an item of the type {shorten(kind)}. Leave it out.")


def _reply(messages: list[Body], *lacking: str) -> Body:
    """The assistant's message that this item belongs to. A reply's items are one in a chat."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(key in last for key in lacking):
        messages.append({"role": "assistant"})
    return messages[-1]


def _content(given: Any) -> Any:
    return given if isinstance(given, str) else list(map(_part, given))


def _part(part: Body) -> Body:
    kind = part["type"]
    if kind in ("input_text", "output_text", "text", "refusal"):
        return {"type": "text", "text": part["refusal" if kind == "refusal" else "text"]}
    if part.get("file_id"):
        refuse_stored("A file_id")
    if kind == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    raise UnsupportedError(f"input has a part of the type {shorten(kind)}. Send text or an image.")


def _tools(given: Any) -> list[Body]:
    tools = []
    for tool in given if isinstance(given, list) else ():
        if (kind := tool.get("type") if isinstance(tool, dict) else None) != "function":
            raise UnsupportedError(f"A tool has the type {shorten(kind)}. Send only functions.")
        function = {key: tool.get(key) for key in ("name", "description", "parameters", "strict")}
        tools.append({"type": "function", "function": _stated(function)})
    return tools


def _format(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {k: v for k, v in given.items() if k != "type"}}
