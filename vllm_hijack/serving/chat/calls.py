"""How models write tool calls. Each format has a parser, and a grammar that enforces `strict`.

Once a call's name is sent it can't be taken back. Until then, what turns out to be no call is
content.
"""

from __future__ import annotations

from dataclasses import dataclass

from vllm_hijack.serving.chat import values
from vllm_hijack.serving.chat.reader import BLANK, Reader, Wait, read_content
from vllm_hijack.serving.chat.values import Tool, Tools
from vllm_hijack.serving.structured import schemas
from vllm_hijack.serving.structured.grammar import ANY, SPACE, Grammar

_ARGUMENTS = ("arguments", "parameters")


@dataclass(frozen=True)
class Calls:
    opener: str = ""
    closer: str = ""
    #: If set, calls come only at the start of the answer, and begin with this. The opener is
    #: optional, and a tool must be among the request's, since an answer could begin the same way.
    lead: str = ""
    #: Several calls stand between one opener and its closer, in square brackets.
    listed: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def read(self, text: Reader, tools: Tools, only_first: bool = False) -> Wait[None]:
        """With `only_first`, an answer that doesn't begin with a call has none."""
        called = False
        while True:
            start = text.at
            yield from text.skip(BLANK + ";" * (called and bool(self.lead)))
            if called and not (yield from text.peek()):
                return
            if (yield from self._group(text, tools)):
                called = True
                continue
            text.at = start
            if self.lead or only_first:
                return (yield from read_content(text))
            text.say("content", (yield from text.skip()) + (yield from text.take(self.opener)))
            yield from text.until(self.opener, to=text.saying("content"))
            if not (yield from text.peek()):
                return

    def rule(self, grammar: Grammar, tools: Tools, with_text: bool, several: bool) -> str:
        """A rule for an answer of calls. `with_text`, it may have any text, and no call."""
        calls = grammar.rule(*(self._one(grammar, *named) for named in tools.items()))
        if self.listed:
            calls = f'"[" {SPACE} {calls}' + f' ("," {SPACE} {calls})*' * several + f' {SPACE} "]"'
        closer = f"({SPACE} {grammar.text(self.closer)}){'?' * bool(self.lead)}"
        rest = f"{SPACE} {calls} {closer * bool(self.closer)}"
        opener, repeats = grammar.text(self.opener), several and not self.listed
        if self.lead:
            whole = f"{grammar.after_blanks(self.opener)}? {rest}" + f' (";" {rest})*' * repeats
            others = [grammar.unless(self.lead, self.opener)] * with_text
            return grammar.rule(whole, *others)
        if with_text:
            return grammar.rule(f"({grammar.through(self.opener)} {rest})* {ANY}")
        return grammar.rule(f"{opener} {rest}" + f" ({SPACE} {opener} {rest})*" * repeats)

    def _group(self, text: Reader, tools: Tools) -> Wait[bool]:
        if not ((yield from text.take(self.opener)) or self.lead):
            return False
        yield from text.skip()
        if self.listed and not (yield from text.take("[")):
            return False
        called = False
        while self.listed or not called:
            yield from text.skip(BLANK + "," * called)
            start = text.at
            if not (yield from self._call(text, tools)):
                text.at = start
                break
            called = True
        for closer in filter(None, ("]" * self.listed, self.closer) if called else ()):
            yield from text.skip()
            yield from text.take(closer)
        return called

    def _call(self, text: Reader, tools: Tools) -> Wait[bool]:
        """Read one call. Returns False, having said nothing, if there is none."""
        raise NotImplementedError

    def _one(self, grammar: Grammar, name: str, tool: Tool) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class AsJson(Calls):
    """`{"name": "add", "arguments": {"a": 1}}`"""

    key: str = "arguments"

    def _call(self, text: Reader, tools: Tools) -> Wait[bool]:
        if not (yield from text.take("{")):
            return False
        name, held, sent = "", None, False
        while True:
            yield from text.skip(f"{BLANK},")
            if (yield from text.take("}")):
                break
            key = values.loads((yield from text.value()))
            is_foreign = self.lead and not sent and key not in ("name", "type", *_ARGUMENTS)
            if is_foreign or not (isinstance(key, str) and (yield from text.take(":"))):
                return sent
            yield from text.skip()
            if key in _ARGUMENTS and name and not sent and (yield from text.peek()) == "{":
                text.say("call", name)
                sent = bool((yield from text.value(to=text.saying("arguments"))))
            elif key in _ARGUMENTS:
                held = yield from text.value()
            else:
                value = values.loads((yield from text.value()))
                if key == "name" and isinstance(value, str) and (value in tools or not self.lead):
                    name = value
        if sent or not name or (self.lead and held is None):
            return sent
        value = values.loads(held or "null")
        text.say("call", name)
        # Some models write the arguments' JSON within a string.
        text.say(
            "arguments", "{}" if not value else value if isinstance(value, str) else held or ""
        )
        return True

    def _one(self, grammar: Grammar, name: str, tool: Tool) -> str:
        head = grammar.text(f'{{"name": {values.dumps(name)}, "{self.key}":')
        return f'{head} {SPACE} {grammar.schema(tool.enforced)} "}}"'


@dataclass(frozen=True)
class AsPython(Calls):
    """`add(a=1, unit="m")`"""

    def _call(self, text: Reader, tools: Tools) -> Wait[bool]:
        name = yield from text.word()
        if name not in tools or not (yield from text.take("(")):
            return False
        before = "{"
        while True:
            yield from text.skip(f"{BLANK},")
            key = yield from text.word()
            yield from text.skip()
            sign = yield from text.take("=" if key else ")")
            if before == "{" and sign:
                text.say("call", name)
            if sign != "=":
                text.say("arguments", ("{}" if before == "{" else "}") if sign else "")
                return bool(sign) or before != "{"
            written = yield from text.value(quotes="\"'")
            if not (yield from text.peek()):  # it may have been cut short
                return True
            text.say("arguments", f"{before}{values.dumps(key)}: {values.to_json(written)}")
            before = ", "

    def _one(self, grammar: Grammar, name: str, tool: Tool) -> str:
        if tool.strict:
            rule = values.one_by_one(
                grammar, name, tool, lambda key, own: f"{grammar.text(f'{key}=')} {own}", '", "'
            )
        else:
            one = f"/\\w+=/ {grammar.schema({})}"
            rule = f'({one} (", " {one})*)?'
        return f'{grammar.text(f"{name}(")} {rule} ")"'


@dataclass(frozen=True)
class AsTags(Calls):
    """Each argument is within tags, and a string has no quotes."""

    #: Each is what comes before and what comes after.
    name: tuple[str, str] = ("", "")
    key: tuple[str, str] = ("", "")
    value: tuple[str, str] = ("", "")
    #: Between a value and its tags.
    pad: str = ""
    tail: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, *self.key, *self.value, self.tail

    def _call(self, text: Reader, tools: Tools) -> Wait[bool]:
        if (yield from text.take(self.name[0])) != self.name[0]:
            return False
        name = yield from text.word()
        if not name or (yield from text.take(self.name[1])) != self.name[1]:
            return False
        before = "{"
        while True:
            yield from text.skip()
            tag = yield from text.take(self.key[0], self.tail)
            if before == "{" and tag:
                text.say("call", name)
            if tag != self.key[0]:
                text.say("arguments", ("{}" if before == "{" else "}") if tag else "")
                return bool(tag) or before != "{"
            key = (yield from text.until(self.key[1])).strip()
            if (yield from text.take(self.key[1])):
                text.say("arguments", f"{before}{values.dumps(key)}: ")
                yield from self._value(text, tools.get(name, values.UNKNOWN), key)
            before = ", "

    def _value(self, text: Reader, tool: Tool, key: str) -> Wait[None]:
        if self.value[0]:
            yield from text.skip()
        yield from text.take(self.value[0] + self.pad)
        ends = self.pad + self.value[1], self.value[1]
        if tool.takes_text(key):
            text.say("arguments", '"')
            yield from text.until(*ends, to=lambda s: text.say("arguments", values.dumps(s)[1:-1]))
            rest = '"'
        else:
            start = text.at
            if tool.strict:  # the closing tag may be within one of its strings
                yield from text.value()
            yield from text.until(*ends)
            rest = tool.to_json(key, text.text[start : text.at])
        if (yield from text.take(*ends)):
            text.say("arguments", rest)

    def _one(self, grammar: Grammar, name: str, tool: Tool) -> str:
        begin, end = self.value[0] + self.pad, self.value[1]

        def write(key: str, as_json: str) -> str:
            choices = schemas.choices(tool.schema_of(key))
            if not tool.takes_text(key):
                value = f"{as_json} {grammar.text(self.pad + end)}"
            elif choices:
                value = grammar.rule(*(grammar.text(f"{own}{self.pad}{end}") for own in choices))
            else:
                value = grammar.through(end)
            head = f"{self.key[0]}{key}{self.key[1]}"
            gap = SPACE * bool(self.value[0])
            return f"{grammar.text(head)} {gap} {grammar.text(begin)} {value} {SPACE}"

        if tool.strict:
            rule = values.one_by_one(grammar, name, tool, write, "")
        else:
            rule = f"({grammar.text(self.key[0])} {grammar.through(end)} {SPACE})*"
        head = grammar.text(f"{self.name[0]}{name}{self.name[1]}")
        return f"{head} {SPACE} {rule} {grammar.text(self.tail)}"


#: What a request is made to write for `tool_choice="required"`, whatever the model.
REQUIRED = AsJson(lead="[", listed=True)
_QWEN3_CODER = AsTags(
    "<tool_call>",
    "</tool_call>",
    name=("<function=", ">"),
    key=("<parameter=", ">"),
    value=("", "</parameter>"),
    pad="\n",
    tail="</function>",
)
_GLM = AsTags(
    "<tool_call>",
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    tail="</tool_call>",
)
_LLAMA = AsJson("<|python_tag|>", lead="{", key="parameters")
_PYTHON = AsPython("<|python_start|>", "<|python_end|>", lead="[", listed=True)
#: By vLLM's name for the parser.
FORMATS: dict[str, Calls] = {
    "hermes": AsJson("<tool_call>", "</tool_call>"),
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
    "glm45": _GLM,
    "glm47": _GLM,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "pythonic": _PYTHON,
    "llama4_pythonic": _PYTHON,
    "mistral": AsJson("[TOOL_CALLS]", listed=True),
    "internlm": AsJson("<|action_start|><|plugin|>", "<|action_end|>", key="parameters"),
    "jamba": AsJson("<tool_calls>", "</tool_calls>", listed=True),
    "granite": AsJson("<|tool_call|>", lead="[", listed=True),
    "granite-20b-fc": AsJson("<function_call>"),
}
