"""Whatever tokens a model picks within a turn's grammar, the parsed reply is what was asked for."""

import asyncio
import json
import random
from typing import Annotated, Literal, Optional, Union

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from support.chats import STRICT, Said, body_of, formatted, named, tool
from support.engines import attempt, outcome, refusal
from support.formats import WRITERS
from support.parrot import ARGUMENTS, byte_tokenizer
from support.process import fresh
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving.chat.parsers import CALLS
from vllm_hijack.serving.structured import guidance, schemas
from vllm_hijack.serving.structured.constraint import Constraint
from vllm_hijack.serving.structured.grammar import Grammar

pytest.importorskip("llguidance")

_NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
EVERY_KIND = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "F"]}, "node": _NODE},
    "properties": {
        "text": {"type": "string", "description": "Any."},
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
        "unit": {"$ref": "#/$defs/unit"},
        "maybe": {"type": ["string", "null"], "maxLength": 3},
        "ratio": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "minItems": 1, "maxItems": 2},
        "tree": {"$ref": "#/$defs/node"},
        "never": False,
    },
    "required": ["code", "unit", "tags"],
}
TOOLS = [tool("every", EVERY_KIND, strict=True), tool("now", strict=True), STRICT[0]]
PARAMETERS = {own["function"]["name"]: own["function"]["parameters"] or {} for own in TOOLS}
ASKED = {
    "strict": {"tools": TOOLS},
    "beside a loose tool": {"tools": [STRICT[0], tool("loose")]},
    "or an answer": {"tools": TOOLS, "response_format": formatted(EVERY_KIND)},
}
FORCED = {
    "required": {"tools": TOOLS, "tool_choice": "required"},
    "named": {"tools": TOOLS, "tool_choice": named("every")},
    "answer": {"response_format": formatted(EVERY_KIND)},
}
CASES = [(parser, name) for parser in CALLS for name in ASKED]
CASES += [(parser, name) for parser in ("hermes", "openai") for name in FORCED]


def tokenizer_for(parser):
    """Markers are tokens: special ones for gpt-oss and Mistral, and otherwise added ones."""
    markers = sorted({*filter(None, CALLS[parser].markers), "<think>", "</think>"})
    pieces = ['{"', '":', '"}', "}\n", ">\n", "\n<", "</", "final", "\n\n"]
    if parser in ("openai", "mistral"):
        return byte_tokenizer(pieces, special=["</s>", "<|call|>", *markers])
    return byte_tokenizer(pieces, markers)


def walk(guide, tokenizer, chance, wishes, script):
    """Tokens that the guide allows: the script's, and then random ones or those of `wishes`."""
    followed, tokens, wish = guide.followed(len(tokenizer), tokenizer, []), [], []
    wishes = [tokenizer.encode(own) for own in wishes]
    while len(tokens) < 2000:
        [mask] = followed.order([tuple(tokens)])
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask.result(), np.uint8))).tolist()
        if not wish and chance.random() < 0.7:
            wish = [*chance.choice([own for own in wishes if own[0] in allowed] or [[]])]
        if len(tokens) < len(script):
            wish = [script[len(tokens)]]
            assert wish[0] in allowed, f"it can't go on from {tokenizer.decode(tokens)!r}"
        if not wish or wish[0] not in allowed:
            wish = [chance.choice(allowed)]
        if wish[0] == tokenizer.eos_token_id:
            return tokenizer.decode(tokens)
        tokens.append(wish.pop(0))
    raise AssertionError(f"it never ends: {tokenizer.decode(tokens)}")


def turn_for(parser, fields):
    """The turn and its guide, as the server plans them."""
    from vllm_hijack.serving.chat import asked, parsers, thoughts
    from vllm_hijack.serving.chat.turn import Turn

    from vllm import SamplingParams
    from vllm.entrypoints.openai.protocol import ChatCompletionRequest

    tokenizer = tokenizer_for(parser)
    body = json.loads(json.dumps(body_of("Hi", **fields)))
    more = asked.take(body, "")
    thought = thoughts.FORMATS["openai_gptoss" if parser == "openai" else "qwen3"]
    turn = Turn(ChatCompletionRequest(**body), more, parsers.Parsers(CALLS[parser], thought))
    asyncio.run(turn.prepare(tokenizer, "auto"))
    turn.begin("assistant", params := SamplingParams())
    return turn, params.logits_processors[0], tokenizer


def walks(parser, name):
    """Each begins with some of a thought and of a right reply. The last two have all of them."""
    from vllm_hijack.serving.chat.sample import Sample

    turn, guide, tokenizer = turn_for(parser, {**ASKED, **FORCED}[name])
    wishes = [*filter(None, CALLS[parser].markers), "<think>", "</think>", "</parameter>", "</s>"]
    wishes += '"{}[])\n'
    thought, final = "<think>\nHm.\n</think>\n\n", ""
    if parser == "openai":
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        final = "<|channel|>final<|message|>"
    call = WRITERS[parser]([("weather", ARGUMENTS[0])]).replace("'", '"') if name in ASKED else ""
    scripts = [tokenizer.encode(thought * (cut % 2) + call)[:cut] for cut in range(0, 90, 9)]
    if name == "strict":
        scripts += [tokenizer.encode(f"{thought}{own}</s>") for own in (f"{final}Yes.", call)]
    found = []
    for seed, script in enumerate(scripts):
        text = walk(guide, tokenizer, random.Random(seed), wishes, script)
        sample, said = Sample(turn.read), Said()
        said.add(sample.delta(text, last=True))
        said.finish_reason = sample.finish_reason("stop")
        found.append((text, said))
    return found


def everything():
    import gc

    import vllm.entrypoints.openai.protocol  # noqa: F401

    gc.freeze()  # as `make_llm` does
    results = {case: attempt(walks, *case) for case in CASES}
    either = tool("either", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, strict=True)
    return {**results, "either": attempt(turn_for, "qwen3_coder", {"tools": [either]})}


@pytest.fixture(scope="module")
def results():
    return fresh(everything)


@pytest.mark.parametrize(("parser", "name"), CASES)
def test_a_reply_that_ends_holds_to_its_schemas(results, parser, name):
    for text, said in outcome(results[parser, name]):
        if any(called == "loose" for called, _ in said.calls):
            continue
        assert said.finish_reason == ("tool_calls" if said.calls else "stop"), text
        for called, arguments in said.parsed:
            jsonschema.validate(arguments, PARAMETERS[called])
        if name in ("required", "named") or (said.calls and name == "or an answer"):
            assert (bool(said.calls), said.content) == (True, ""), text
        elif "answer" in name:
            jsonschema.validate(json.loads(said.content), EVERY_KIND)
    everyone = [said for _, said in results[parser, name]]
    assert any(said.calls for said in everyone) == (name != "answer")


@pytest.mark.parametrize("parser", CALLS)
def test_the_model_may_write_as_it_was_trained_to(results, parser):
    *_, (_, answer), (_, call) = outcome(results[parser, "strict"])
    assert answer == Said("Hm.", "Yes.", [], "stop")
    assert (call.reasoning, call.parsed) == ("Hm.", [("weather", ARGUMENTS[0])])


def test_what_a_format_cannot_enforce_is_refused_by_name(results):
    assert "'either' has anyOf" in refusal(results["either"])


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"properties": {"minimum": {"type": "integer"}}, "default": {"not": 1}}, None),
        ({"$defs": {"a": {"items": {"anyOf": [{"minimum": 1}]}}}}, "minimum"),
        ({"type": "array", "uniqueItems": False}, None),
        ({"pattern": "a+", "maxLength": 2}, "maxLength"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, None),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"allOf": [{"type": "string"}]}, None),
        ({"properties": [], "anyOf": 3, "items": [None]}, None),
    ],
)
def test_the_keywords_that_outlines_overlooks(schema, keyword):
    assert schemas.overlooked(schema, "outlines") == keyword


def guide_for(kind, value):
    grammar = Grammar("field", None)
    return guidance.Guide("field", grammar.finish(grammar.constraint(Constraint("", kind, value))))


def test_closing_objects_never_makes_one_of_look_enforceable():
    some = {"type": "object", "properties": {"b": {}}}
    with pytest.raises(UnsupportedError, match="oneOf"):
        guide_for(
            "json", {"oneOf": [{**some, "properties": {"a": {}}, "required": ["a"]}, some]}
        ).check()


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    friend: Optional[Annotated[Union[Cat, "Dog"], Field(discriminator="kind")]] = None


def test_a_tagged_union_always_has_its_tag():
    schema = TypeAdapter(Annotated[Union[Cat, Dog], Field(discriminator="kind")]).json_schema()
    guide, tokenizer = guide_for("json", schema), byte_tokenizer()
    pets = [json.loads(walk(guide, tokenizer, random.Random(s), [], [])) for s in range(20)]
    for pet in pets:
        jsonschema.validate(pet, schema)
    assert {pet["kind"] for pet in pets} == {"cat", "dog", "pup"}
    schema["$defs"]["Dog"]["properties"]["kind"]["enum"].append("cat")
    del schema["$defs"]["Dog"]["properties"]["friend"]
    with pytest.raises(UnsupportedError, match="oneOf"):
        guide_for("json", schema).check()


def test_a_tokenizer_like_llama_2s_and_one_that_llguidance_cannot_read():
    import transformers
    from tokenizers import Tokenizer, decoders, models, normalizers

    words = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    inner = Tokenizer(models.BPE(dict(zip(words, range(260))), [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    assert guidance.why_not(tokenizer) is None
    assert walk(guide_for("choice", ["a a é"]), tokenizer, random.Random(0), [], []) == "a a é"
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    assert "tokenizer of bytes" in guidance.why_not(tokenizer)
