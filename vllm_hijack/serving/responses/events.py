"""A chat's chunks, as a response and the events that build it."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any, Callable

from vllm_hijack.serving.fields import Body

#: A response repeats these fields of its request. Each has the value for one that leaves it out.
_REPEATED: Body = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **{"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
    "text": {"format": {"type": "text"}},
}
#: By an item's type: how its id begins, and the name of its events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class Response:
    """Each method gives events. One holds live parts of `body`, so write it before the next."""

    def __init__(self, given: Body, model: str, count_tokens: Callable[[str], int]) -> None:
        self.body: Body = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{
                key: own if given.get(key) is None else given[key] for key, own in _REPEATED.items()
            },
        }
        self._count_tokens, self._numbers = count_tokens, itertools.count()
        self._open: Body = {}
        self._is_cut = False

    def begin(self) -> Iterator[Body]:
        yield self._event("created", response=self.body)
        yield self._event("in_progress", response=self.body)

    def take(self, chunk: Body) -> Iterator[Body]:
        if error := chunk.get("error"):
            code = "invalid_prompt" if error["code"] < 500 else "server_error"
            self.body["error"] = {"code": code, "message": error["message"]}
        if usage := chunk.get("usage"):
            self.body["usage"] = self._usage(usage)
        for choice in chunk.get("choices", ()):
            delta = choice["delta"]
            for kind, key in (("reasoning", "reasoning"), ("message", "content")):
                if delta.get(key):
                    if self._open.get("type") != kind:
                        yield from self._begin_item(kind)
                    yield self._add(delta[key])
            for call in delta.get("tool_calls") or ():
                if name := call["function"].get("name"):
                    yield from self._begin_item("function_call", call_id=call["id"], name=name)
                if arguments := call["function"].get("arguments"):
                    yield self._add(arguments)
            self._is_cut = choice.get("finish_reason") == "length"

    def end(self) -> Iterator[Body]:
        status = "failed" if self.body["error"] else "incomplete" if self._is_cut else "completed"
        if status == "completed" and not self.body["output"]:
            yield from self._begin_item("message")
        yield from self._end_item("completed" if status == "completed" else "incomplete")
        if status == "incomplete":
            self.body["incomplete_details"] = {"reason": "max_output_tokens"}
        self.body["status"] = status
        yield self._event(status, response=self.body)

    def _begin_item(self, kind: str, **call: str) -> Iterator[Body]:
        yield from self._end_item("completed")
        own: Body = {"role": "assistant"} if kind == "message" else {"summary": []}
        own = {**call, "arguments": ""} if call else {"content": [], **own}
        name = f"{_ITEMS[kind][0]}_{secrets.token_hex(16)}"
        self._open = item = {"id": name, "type": kind, "status": "in_progress", **own}
        self.body["output"].append(item)
        yield self._event("output_item.added", output_index=self._index, item=item)
        if not call:
            part: Body = {"type": _ITEMS[kind][1], "text": ""}
            item["content"].append({**part, "annotations": []} if kind == "message" else part)
            yield self._of_item("content_part.added", part=item["content"][0])

    def _add(self, text: str) -> Body:
        holder, key = self._text
        holder[key] += text
        return self._of_text("delta", delta=text)

    def _end_item(self, status: str) -> Iterator[Body]:
        if item := self._open:
            holder, key = self._text
            named = {"name": item["name"]} if "name" in item else {}
            yield self._of_text("done", **named, **{key: holder[key]})
            if holder is not item:
                yield self._of_item("content_part.done", part=holder)
            item["status"] = status
            yield self._event("output_item.done", output_index=self._index, item=item)

    @property
    def _index(self) -> int:
        return len(self.body["output"]) - 1

    @property
    def _text(self) -> tuple[Body, str]:
        """Where the open item keeps its text."""
        item = self._open
        return (item["content"][0], "text") if "content" in item else (item, "arguments")

    def _of_text(self, step: str, **fields: Any) -> Body:
        kind = self._open["type"]
        more: Body = {"logprobs": []} if kind == "message" else {}
        return self._of_item(f"{_ITEMS[kind][1]}.{step}", **fields, **more)

    def _of_item(self, kind: str, **fields: Any) -> Body:
        part = {"content_index": 0} if "content" in self._open else {}
        return self._event(
            kind, item_id=self._open["id"], output_index=self._index, **part, **fields
        )

    def _event(self, kind: str, **fields: Any) -> Body:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self, usage: Body) -> Body:
        thoughts = [own for own in self.body["output"] if own["type"] == "reasoning"]
        thought = sum(self._count_tokens(own["content"][0]["text"]) for own in thoughts)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(thought, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }
