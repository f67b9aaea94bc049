"""Tools for the parrot, and a chat's reply in one form, streamed or not."""

import json
from dataclasses import dataclass, field

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Zürich", "Oslo"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", WEATHER), tool("now"), tool("find", {"type": "object"})]
STRICT = [tool("weather", WEATHER, strict=True), *TOOLS[1:]]


def named(name):
    return {"type": "function", "function": {"name": name}}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}


def body_of(cue, **fields):
    return {
        "model": "m",
        "messages": [{"role": "user", "content": cue}],
        "temperature": 0,
        **fields,
    }


@dataclass
class Said:
    reasoning: str = ""
    content: str = ""
    #: Each is a name and the text of its arguments.
    calls: list = field(default_factory=list)
    finish_reason: str = None
    ids: list = field(default_factory=list, compare=False)

    def add(self, delta):
        assert self.finish_reason is None
        self.reasoning += delta.get("reasoning") or ""
        self.content += delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            if call.get("index", len(self.calls)) == len(self.calls):
                assert call["type"] == "function"
                self.ids.append(call["id"])
                self.calls.append([call["function"]["name"], ""])
            else:  # the id and the name come once
                assert ({*call}, {*call["function"]}) == ({"index", "function"}, {"arguments"})
            self.calls[call.get("index", -1)][1] += call["function"]["arguments"]

    @property
    def parsed(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def chunks_of(text):
    *events, done = [line.removeprefix("data: ") for line in text.split("\n") if line]
    assert done == "[DONE]"
    return list(map(json.loads, events))


def said_in(reply):
    """What each choice of an HTTP reply says."""
    assert reply.status_code == 200, reply.text
    said = {}
    for chunk in chunks_of(reply.text) if reply.text.startswith("data:") else [reply.json()]:
        for choice in chunk["choices"]:
            own, delta = said.setdefault(choice["index"], Said()), choice.get("delta")
            delta = choice["message"] if delta is None else delta
            assert delta.get("reasoning") == delta.get("reasoning_content")
            own.add(delta)
            own.finish_reason = choice["finish_reason"]
    return [said[index] for index in sorted(said)]
