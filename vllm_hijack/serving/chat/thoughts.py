"""How models set their thought apart from their answer. Each format has a parser and a grammar."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Callable, Literal, Optional, Union

from vllm_hijack.serving.chat.reader import Reader, Wait, read_content
from vllm_hijack.serving.chat.values import Tools
from vllm_hijack.serving.structured.grammar import ANY, SPACE, Grammar

#: Where the prompt leaves the model: within a thought, past it, or free to begin one.
State = Literal["open", "closed", "free"]
#: Reads the answer, unless that is plain content.
Answer = Optional[Callable[[Reader], Wait[None]]]

_OPEN, _CLOSE = "<think>", "</think>"
#: How many may come before a thought. With no limit, a small model could write nothing else.
_BLANKS = 4
_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")


@dataclass(frozen=True)
class Tags:
    """`<think>...</think>`, and then the answer."""

    #: The model thinks whether or not it writes the first tag.
    always: bool = False
    markers = (_OPEN, _CLOSE)

    def state(self, prompt: str, begun: str | None) -> State:
        """`begun` is the message that the model is to go on with, if any."""
        if begun:
            return "open" if begun.rfind(_OPEN) > begun.rfind(_CLOSE) else "closed"
        if prompt.rstrip().endswith(_CLOSE):
            return "closed"
        return "open" if self.always or prompt.rstrip().endswith(_OPEN) else "free"

    def read(self, text: Reader, state: State, answer: Answer, tools: Tools) -> Wait[None]:
        if state != "closed":
            is_early = len((yield from text.skip())) <= _BLANKS
            if (is_early and (yield from text.take(_OPEN))) or state == "open":
                yield from text.skip("\n")
                yield from text.until(_CLOSE, to=text.saying("reasoning"), trim="\n")
                if not (yield from text.take(_CLOSE)):
                    return
                yield from text.skip("\n")
            else:
                text.at = 0
        yield from (answer or read_content)(text)

    def start(self, grammar: Grammar, state: State, answer: str | None, calls: str | None) -> str:
        rest = grammar.rule(*filter(None, (answer, calls)))
        thought = f"{grammar.through(_CLOSE)} /\\n{{1,2}}/?"
        if state == "free":
            opening = grammar.rule(
                f"/[ \\t\\r\\n]{{0,{_BLANKS}}}/ {grammar.text(_OPEN)}", lazy=True
            )
            return f"({opening} {thought})? {rest}"
        return f"{thought} {rest}" if state == "open" else rest


class Channels:
    """gpt-oss writes messages, each with a header that names its channel, and any tool."""

    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    last = "<|call|>"

    def state(self, prompt: str, begun: str | None) -> State:
        return "closed" if begun or prompt.endswith(_MESSAGE) else "free"

    def read(self, text: Reader, state: State, answer: Answer, tools: Tools) -> Wait[None]:
        ends, thought = (_END, self.last, "<|return|>"), False
        while True:
            start = text.at
            yield from text.skip()
            if start and not (yield from text.peek()):
                return
            is_header = yield from text.take(_START, _CHANNEL, "to=")
            text.at = start
            if not is_header:
                return (yield from (answer or read_content)(text))
            header = yield from text.until(_MESSAGE)
            if not (yield from text.take(_MESSAGE)):
                return
            recipient = _RECIPIENT.search(header)
            if recipient and tools and (recipient[1] or recipient[2] in tools):
                text.say("call", recipient[2])
                yield from text.skip()
                if not (yield from text.value(to=text.saying("arguments"))):
                    text.say("arguments", "{}" * bool((yield from text.peek())))
                yield from text.until(*ends, to=text.saying("arguments"), trim=" \n")
            elif recipient or f"{_CHANNEL}analysis" in header:
                text.say("reasoning", "\n" * thought)
                thought = True
                yield from text.until(*ends, to=text.saying("reasoning"))
            elif answer:
                return (yield from answer(text))
            else:
                yield from text.until(*ends, to=text.saying("content"))
            yield from text.take(*ends)

    def start(self, grammar: Grammar, state: State, answer: str | None, calls: str | None) -> str:
        if state == "closed":
            return answer or ANY
        thought = f"{grammar.text(f'{_CHANNEL}analysis{_MESSAGE}')} {grammar.through(_END)}"
        # No message may follow free text, since it could be a call.
        final = f"{grammar.text(f'{_CHANNEL}final{_MESSAGE}')} {answer or grammar.without(_END)}"
        rest = grammar.rule(*filter(None, (final, calls)))
        return f"({thought} {grammar.text(f'{_START}assistant')})? {rest}"

    def rule(self, grammar: Grammar, tools: Tools, with_text: bool, several: bool) -> str:
        """A rule for one call, which ends the turn. Text is another channel's."""
        kind = f'(" json" | {SPACE} {grammar.text(f"{_CONSTRAIN}json")})? {grammar.text(_MESSAGE)}'
        rules = []
        for name, tool in tools.items():
            channel, to = f"{_CHANNEL}commentary", f" to=functions.{name}"
            head = f"({grammar.text(channel + to)} | {grammar.text(to + channel)})"
            rules.append(f"{head} {kind} {grammar.schema(tool.enforced)}")
        return grammar.rule(*rules)


Thought = Union[Tags, Channels]
CHANNELS = Channels()
#: By vLLM's name for the parser.
FORMATS: dict[str, Thought] = {
    "deepseek_r1": Tags(always=True),
    "qwen3": Tags(),
    "glm45": Tags(),
    "openai_gptoss": CHANNELS,
}
