"""Earlier messages, as clients send them back."""

from __future__ import annotations

from typing import Any

from vllm_hijack.serving.chat import values
from vllm_hijack.serving.fields import Body
from vllm_hijack.serving.structured.schemas import part

_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
#: What clients keep beside a message, and no model reads.
_NOTES = {
    *("annotations", "cache_control", "id", "parsed", "phase", "provider_specific_fields"),
    *("reasoning_details", "reasoning_items", "refusal", "status", "thinking_blocks"),
}
_TEXTS = ("text", "input_text", "output_text")


def take_thoughts(messages: list[Any], template: str) -> dict[int, str]:
    """Make each message plain. Returns their thoughts by place, if the template reads any."""
    pairs = list(map(plain, messages))
    messages[:] = [message for message, _ in pairs]
    is_read = any(name in template for name in _THOUGHTS)
    return {place: thought for place, (_, thought) in enumerate(pairs) if thought and is_read}


def plain(message: Any) -> tuple[Any, str]:
    """The message as vLLM takes it, and its thought. vLLM's validation reports what is wrong."""
    if not isinstance(message, dict):
        return message, ""
    unread = {*_NOTES, *_THOUGHTS}
    own = {key: value for key, value in message.items() if value is not None and key not in unread}
    thoughts = [message.get(key) for key in _THOUGHTS]
    if isinstance(parts := own.get("content"), list):
        thoughts += [part(one).get(key) for one in filter(_is_thought, parts) for key in _THOUGHTS]
        own["content"] = [_part(one) for one in parts if not _is_thought(one)] or ""
    empty = None if own.get("role") == "assistant" else ""
    own.setdefault("content", message.get("refusal") or empty)
    # Templates ask whether the key is there.
    if calls := own.pop("tool_calls", None):
        own["tool_calls"] = list(map(_call, calls)) if isinstance(calls, list) else calls
    return own, next((text for text in thoughts if text and isinstance(text, str)), "")


def show_thought(message: Body, thought: str) -> None:
    """Give it to the chat template, under each name that templates know."""
    message.update(reasoning_content=thought, reasoning=thought)
    if not (message.get("content") and message.get("tool_calls")):  # gpt-oss's refuses all three
        message["thinking"] = thought


def _is_thought(one: Any) -> bool:
    return part(one).get("type") in _THOUGHTS


def _part(one: Any) -> Any:
    return {"type": "text", "text": one.get("text")} if part(one).get("type") in _TEXTS else one


def _call(call: Any) -> Any:
    if not (function := part(call, "function")):
        return call
    given = function.get("arguments") or "{}"
    # vLLM parses them. Those of a call that was cut short go to the template as a string.
    if not isinstance(given, str) or values.loads(given := given.strip() or "{}") is ...:
        given = values.dumps(given)
    function = {"name": function.get("name"), "arguments": given}
    return {"id": call.get("id") or "", "type": "function", "function": function}
