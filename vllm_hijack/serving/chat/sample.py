"""One sample's text, as OpenAI's deltas."""

from __future__ import annotations

import secrets
from typing import Any, Callable

from vllm_hijack.serving.chat import values
from vllm_hijack.serving.chat.reader import Reader, Wait


class Sample:
    def __init__(self, read: Callable[[Reader], Wait[None]], short_ids: bool = False) -> None:
        self._text, self._short_ids = Reader(), short_ids
        self._steps = read(self._text)
        self._arguments: list[str] = []

    def delta(self, more: str, last: bool) -> dict[str, Any]:
        """What the client can now be told. A call has its id and name only when it begins."""
        text, delta = self._text, dict[str, Any]()
        text.text, text.ended = text.text + more, last
        next(self._steps, None)
        for kind, own in text.pieces:
            if kind == "call":
                call = {"index": len(self._arguments), "id": self._new_id(), "type": "function"}
                function = {"name": own, "arguments": ""}
                delta.setdefault("tool_calls", []).append({**call, "function": function})
                self._arguments.append("")
            elif kind == "arguments":
                goes_on = {"index": len(self._arguments) - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [goes_on])[-1]["function"]["arguments"] += own
                self._arguments[-1] += own
            else:
                delta[kind] = delta.get(kind, "") + own
        text.pieces.clear()
        return delta

    def finish_reason(self, engines: str) -> str:
        """It is `tool_calls` only if the model has ended its turn, and each call is whole."""
        whole = all(isinstance(values.loads(own), dict) for own in self._arguments)
        return "tool_calls" if engines == "stop" and self._arguments and whole else engines

    def _new_id(self) -> str:
        own = secrets.token_hex(12)
        return own[:9] if self._short_ids else f"chatcmpl-tool-{own}"
