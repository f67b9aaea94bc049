"""Each parser reads what its models write, and reads any text alike wherever it is cut."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chats import Said
from support.formats import WRITERS, as_coder
from vllm_hijack.serving.chat import calls, thoughts
from vllm_hijack.serving.chat.sample import Sample
from vllm_hijack.serving.chat.values import Tool

TYPES = {"text": "string", "count": "integer", "on": "boolean", "more": "object", "list": "array"}
_SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
_SCHEMA["properties"]["maybe"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
TOOLS = {name: Tool(_SCHEMA) for name in ("add", "get-weather", "mcp.find_2")}


TEXT = st.text(st.sampled_from("ab \n\"'\\{}[](),:=<>/é😀1"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
OF_TYPE = {
    "text": TEXT | st.sampled_from(["12", "null", "True", '"quoted"', "</tool_call>"]),
    "count": st.integers(),
    "on": st.booleans(),
    "more": st.dictionaries(TEXT, VALUES, max_size=2),
    "list": st.lists(VALUES, max_size=2),
    "maybe": st.sampled_from([None, "12", "a b"]),
}
CALL = st.tuples(st.sampled_from(sorted(TOOLS)), st.fixed_dictionaries({}, optional=OF_TYPE))
CUTS = st.lists(st.integers(1, 12), min_size=1, max_size=6)


def reader(parser, thought="qwen3", state="free"):
    if parser == "openai":
        return partial(thoughts.CHANNELS.read, state=state, answer=None, tools=TOOLS)
    answer = partial(calls.FORMATS[parser].read, tools=TOOLS)
    return partial(thoughts.FORMATS[thought].read, state=state, answer=answer, tools=TOOLS)


def read(parser, text, cuts=None, **more):
    """`cuts` has the lengths of the pieces, over and over."""
    sample, said, at = Sample(reader(parser, **more)), Said(), 0
    while cuts and at < len(text):
        size, *cuts = *cuts, cuts[0]
        said.add(sample.delta(text[at : (at := at + size)], last=False))
    said.add(sample.delta(text[at:], last=True))
    said.finish_reason = sample.finish_reason("stop")
    return said


def test_every_parser_is_tested():
    assert {*WRITERS} == {*calls.FORMATS, "openai"}


@pytest.mark.parametrize("parser", WRITERS)
@settings(max_examples=40)
@given(made=st.lists(CALL, min_size=1, max_size=3), cuts=CUTS, end=st.integers(1, 200))
def test_calls_are_read_as_written_wherever_they_are_cut(parser, made, cuts, end):
    text = WRITERS[parser](made)
    said = read(parser, text)
    assert (said.parsed, said.content, said.finish_reason) == (made, "", "tool_calls")
    assert len(set(said.ids)) == len(made)
    assert read(parser, text, cuts) == read(parser, text, [1]) == said
    short = read(parser, text[:end])
    assert read(parser, text[:end], cuts) == short
    if short.finish_reason == "tool_calls":
        assert short.parsed == made[: len(short.calls)]


@pytest.mark.parametrize("parser", WRITERS)
@settings(max_examples=60)
@given(data=st.data(), cuts=CUTS, state=st.sampled_from(["free", "open", "closed"]))
def test_a_garbled_reply_is_read_alike_wherever_it_is_cut(parser, data, cuts, state):
    whole = "<think>\na\n</think>\n\n" + WRITERS[parser]([("add", {"text": "a", "list": [1]})] * 2)
    places = st.integers(0, len(whole))
    parts = TEXT | st.just(whole) | st.builds(lambda a, n: whole[a : a + n], places, places)
    text = "".join(data.draw(st.lists(parts, max_size=5)))
    alike = [read(parser, text, own, state=state) for own in (None, cuts, [1])]
    assert alike[1:] == alike[:2]


@pytest.mark.parametrize("parser", WRITERS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        " Two lines\n\n",
        '{"name": "Ada", "parameters": {}}',
        "[1, 2] and [f(x) for x in y]",
        "[add(x) for x in y]",
        "Write <tool_call> and [TOOL_CALLS], or <think>.",
        "<tool_call>\n{not json}\n</tool_call>",
        "<thin",
    ],
)
def test_text_that_is_no_call_is_content_to_the_letter(parser, text):
    assert read(parser, text, [1]) == Said(content=text, finish_reason="stop")


@pytest.mark.parametrize(
    ("parser", "text", "arguments"),
    [
        (
            "hermes",
            '<tool_call>{"arguments": {"on": true}, "name": "add"}</tool_call>',
            {"on": True},
        ),
        ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"on\\": 1}"}', {"on": 1}),
        ("hermes", '<tool_call>{"name": "add"}</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "add", "arguments": null}</tool_call>', {}),
        ("llama3_json", '{"type": "function", "name": "add", "parameters": {}}', {}),
        ("pythonic", "[add(more={'a': true}, list=(1, 2))]", {"more": {"a": True}, "list": [1, 2]}),
        ("pythonic", "[add(text='\\ud800', count=NaN)]", {"text": "?", "count": "NaN"}),
        ("qwen3_coder", as_coder("add", {"new": "[1]", "count": "x"}), {"new": [1], "count": "x"}),
        ("openai", " to=functions.add<|channel|>commentary json<|message|>{}<|call|>", {}),
    ],
)
def test_other_ways_that_models_write_a_call(parser, text, arguments):
    said = read(parser, text, [1])
    assert (said.parsed, said.content) == ([("add", arguments)], "")


def test_a_call_that_is_not_whole_ends_as_a_stop():
    said = read("hermes", '<tool_call>{"name": "add", "arguments": {"a": [1}</tool_call>')
    assert (said.calls, said.finish_reason) == ([["add", '{"a": [1}']], "stop")


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "glm45", "openai"])
def test_a_long_argument_is_streamed_as_it_comes(parser):
    before, _ = WRITERS[parser]([("add", {"text": "abc@"})]).split("@")
    said = Said()
    said.add(Sample(reader(parser)).delta(before, last=False))
    assert said.calls == [["add", '{"text": "abc']]


CALLED = WRITERS["hermes"]([("add", {})])


@pytest.mark.parametrize(
    ("thought", "prompt", "text", "reasoning", "content"),
    [
        ("qwen3", "assistant\n", "<think>\nHm.\n\nSo.\n</think>\n\nYes.", "Hm.\n\nSo.", "Yes."),
        ("qwen3", "assistant\n", "Yes.", "", "Yes."),
        ("qwen3", "<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("qwen3", "<think>\n\n</think>\n\n", "<think>a", "", "<think>a"),
        ("qwen3", "user: <think>?\nassistant\n", "Yes.", "", "Yes."),
        ("qwen3", "assistant\n", f"<think>{CALLED}", CALLED, ""),
        ("glm45", "<|assistant|>", "\n<think>Hm.</think>\nYes.", "Hm.", "Yes."),
        ("deepseek_r1", "assistant", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("deepseek_r1", "assistant", "<think>Hm.", "Hm.", ""),
        ("deepseek_r1", "</think>", "Yes.", "", "Yes."),
    ],
)
def test_the_thought_is_split_from_the_answer(thought, prompt, text, reasoning, content):
    state = thoughts.FORMATS[thought].state(prompt, None)
    said = read("hermes", text, [1], thought=thought, state=state)
    assert said == Said(reasoning, content, [], "stop")


def test_gpt_osss_channels():
    messages = [
        "analysis<|message|>Hm.",
        "analysis to=python<|message|>1+1",
        "final<|message|>Two.",
    ]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{own}" for own in messages)
    assert read("openai", text, [1]) == Said("Hm.\n1+1", "Two.", [], "stop")
