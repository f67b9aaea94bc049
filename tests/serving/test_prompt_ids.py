"""`LLM` and the engines give a prompt the ids that the OpenAI server would."""

import asyncio
import shutil

import pytest

from support.checkpoints import VOCABULARY
from support.engines import (
    PROMPTS,
    attempt,
    complete,
    complete_async,
    make_async_engine,
    make_llm,
    outcome,
    refusal,
    sampling,
)
from support.process import fresh
from support.reference import assert_matches
from support.releases import only_before, since
from support.skipping import assert_needed, skip_patches, with_and_without
from support.vision import IMAGE, picture, save_llava

TEMPLATE = "{{ bos_token }}{% for message in messages %} {{ message.content }}{% endfor %}"
WORDS = " ".join(f"w{token}" for token in range(10, 30))
LONG = list(range(3, VOCABULARY)) * 2  # past the model's context


def with_tokenizer(folder):
    """One that begins a text with BOS, as its chat template does too."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = {1: "<s>", IMAGE: "<image>"}
    words = Tokenizer(models.WordLevel({names.get(t, f"w{t}"): t for t in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "additional_special_tokens": ["<image>"]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(given):
    llm, messages = make_llm(given["llama"]), [{"role": "user", "content": "w5 w6"}]
    [result] = llm.chat(messages, sampling(max_tokens=1))
    assert result.prompt_token_ids == llm.get_tokenizer().apply_chat_template(messages) == [1, 5, 6]
    assert result.prompt == (None if since("0.8.5") else "<s> w5 w6")
    assert llm.generate("w5 w6", sampling(max_tokens=1))[0].prompt_token_ids == [1, 5, 6]


def truncate(given):
    llm = make_llm(given["llama"])
    texts = llm.generate([WORDS] * 2, [sampling(truncate_prompt_tokens=n) for n in (10, None)])
    assert texts[0].prompt_token_ids == list(range(20, 30))
    assert texts[1].prompt_token_ids == [1, *range(10, 30)]
    return complete(llm, [PROMPTS[1], LONG], truncate_prompt_tokens=10)


async def truncate_async(given):
    engine = make_async_engine(given["llama"])
    try:
        return await complete_async(engine, [PROMPTS[1], LONG], truncate_prompt_tokens=10)
    finally:
        engine.shutdown_background_loop()


def with_an_image(given):
    from vllm.multimodal.utils import encode_image_base64

    llm = make_llm(given["llava"])
    url = f"data:image/jpeg;base64,{encode_image_base64(picture(0))}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "w5 w6"}]

    def ids(keep):
        settings = sampling(max_tokens=1, truncate_prompt_tokens=keep)
        return llm.chat([{"role": "user", "content": parts}], settings)[0].prompt_token_ids

    return {keep: attempt(ids, keep) for keep in (None, 4, 2)}


def for_an_encoder(given):
    llm = make_llm(given["bart"])
    [result] = llm.generate(WORDS, sampling(max_tokens=1, truncate_prompt_tokens=10))
    return result.encoder_prompt_token_ids


CHECKS = {"serving.chat_ids": chat, "serving.truncate_prompt": truncate}


def run_all(given):
    results = {"async": attempt(asyncio.run, truncate_async(given))}
    results.update(image=attempt(with_an_image, given), encoder=attempt(for_an_encoder, given))
    results.update(with_and_without(CHECKS, given))
    skip_patches("serving.chat_ids")
    return {**results, "image, skipped": attempt(with_an_image, given)}


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    bart = {f"{side}_{key}": sides[key] for side in ("encoder", "decoder") for key in sides}
    given = {"llava": with_tokenizer(save_llava(tmp_path_factory.mktemp("llava")))}
    for name, source in {"llama": tiny("llama"), "bart": tiny("bart", **BART, **bart)}.items():
        given[name] = with_tokenizer(shutil.copytree(source, tmp_path_factory.mktemp(name) / "m"))
    return fresh(run_all, given)


BART = dict.fromkeys(("num_hidden_layers", "num_key_value_heads"), ...)


def test_chat_gives_the_ids_of_the_template(results):
    assert_needed(results["serving.chat_ids"], r"assert \[1, 1, 5, 6\] == \[1, 5, 6\]|apply_chat")


def test_truncation_is_needed(results):
    assert_needed(results["serving.truncate_prompt"], r"range\(20, 30\)")


def test_both_engines_keep_the_last_tokens(results, tiny):
    for result in (results["serving.truncate_prompt"][0], results["async"]):
        assert [own.prompt for own in outcome(result)] == [PROMPTS[1], LONG[-10:]]
        assert_matches(tiny("llama"), result)


def test_an_encoder_gets_the_last_tokens(results):
    assert outcome(results["encoder"]) == list(range(20, 30))


@only_before("0.8.5", "vLLM adds no second one")
def test_without_its_patch_a_chat_with_an_image_has_two_bos_tokens(results):
    assert outcome(results["image, skipped"])[None][:2] == [1, 1]


def test_an_image_counts_as_its_placeholder_and_is_never_cut(results):
    ids = outcome(results["image"])
    assert ids[None] == ids[4] == [1, *[IMAGE] * 4, 5, 6]
    assert "truncate_prompt_tokens=2" in refusal(ids[2])
