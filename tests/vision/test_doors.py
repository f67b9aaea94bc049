"""Images in chats: through the server and `LLM.chat`, from data, files and a host of our own."""

import io
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import image_text, media, seeing
from support.engines import attempt, completions, make_llm, outcome, refusal, sampling
from support.media import asking, data_url, saved
from support.process import ROOT, fresh, run
from support.releases import on_our_backend
from support.seeing import A, B, C, Scene
from support.server import serving
from support.skipping import NOT_REFUSED, assert_needed, with_and_without
from support.vision import IMAGE, picture, save_llava
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving.media.fetching import Rules
from vllm_hijack.serving.media.pictures import decode

FILE, ODD = saved(picture(*A)), media.odd_files()
_LIMITS = {
    "VLLM_MAX_IMAGE_PIXELS": "1000000",
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "1",
    "VLLM_IMAGE_FETCH_TIMEOUT": "10",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_text.save(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ("open/my cat.png", "closed/cat.png", "open-too/cat.png"):
        (root / name).parent.mkdir()
        (root / name).write_bytes(FILE)
    (root / "open/link.png").symlink_to(root / "closed/cat.png")
    (root / "open/large.png").write_bytes(FILE + bytes(1 << 20))
    return root


@pytest.fixture(scope="module")
def host():
    with media.host(FILE) as own:
        yield own


@pytest.fixture(scope="module")
def server(folder, files, tmp_path_factory):
    options = "--max-model-len 512 --limit-mm-per-prompt image=2 --allowed-media-domains 127.0.0.1"
    more = "--allowed-local-media-path", files / "open"
    with serving(
        folder,
        tmp_path_factory.mktemp("log"),
        *options.split(),
        *more,
        env={**_LIMITS, **on_our_backend()},
    ) as own:
        yield own


def answer(server, *parts, **fields):
    reply = server.chat(messages=asking(*parts), temperature=0, logprobs=True, **fields)
    assert reply.status_code == 200, reply.text
    steps = reply.json()["choices"][0]["logprobs"]["content"]
    return [reply.json()["usage"]["prompt_tokens"], *(step["logprob"] for step in steps)]


def like(other):
    return pytest.approx(other, abs=1e-4)


def refused(server, *parts, **fields):
    reply = server.chat(messages=asking(*parts), **fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["message"]


@pytest.mark.parametrize("kind", ODD)
def test_an_image_reads_as_a_viewer_shows_it(server, kind):
    raw, shown = ODD[kind]
    assert np.array_equal(decode(raw), shown)
    assert answer(server, data_url(raw)) == like(answer(server, data_url(saved(shown))))


@given(
    st.sampled_from([raw for raw, _ in ODD.values()]), st.integers(0, 300), st.binary(max_size=4)
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(raw, place, damage):
    found = attempt(decode, raw[:place] + damage + raw[place + len(damage) : 4000 + 40 * place])
    assert getattr(found, "mode", None) == "RGB" or "An image" in refusal(found)


def test_each_source_gives_the_same_answer(server, host, files):
    usual = answer(server, data_url(FILE), "What is it?")
    assert usual != like(answer(server, data_url(saved(picture(*B))), "What is it?"))
    for url in (f"{host.url}/cat", f"{host.url}/to/%2Fcat", (files / "open/my cat.png").as_uri()):
        assert answer(server, url, "What is it?") == like(usual)


@pytest.mark.parametrize(
    ("url", "words"),
    {
        "text": (data_url(b"<html>"), "its 6 bytes are in no known format"),
        "cut short": (data_url(FILE[:-900]), "can't be read: image file is truncated"),
        "PostScript": (data_url(saved(picture(*A), "EPS")), "no known format"),
        "no base64": ("data:image/png;base64,abc", "base64"),
        "many pixels": (data_url(saved(Image.new("1", (1001, 1000)))), "than 1,000,000 pixels"),
        "many bytes": ("{host}/large", "larger than 1 MiB"),
        "slow": ("{host}/slow", "did not arrive within 10 s"),
        "missing": ("{host}/missing", "status 404"),
        "endless": ("{host}/loop", "redirects more than 10 times"),
        "to a file": ("{host}/to/file:{files}/closed/cat.png", "Give an http, https or data URL"),
        "outside": ("file://{files}/closed/cat.png", "within --allowed-local-media-path"),
        "beside": ("file://{files}/open-too/cat.png", "within --allowed-local-media-path"),
        "upwards": ("file://{files}/open/../closed/cat.png", "within --allowed-local-media-path"),
        "linked": ("file://{files}/open/link.png", "within --allowed-local-media-path"),
        "large file": ("file://{files}/open/large.png", "larger than 1 MiB"),
    }.values(),
    ids=lambda own: own[-24:],
)
def test_a_bad_image_gets_a_400(server, host, files, url, words):
    assert words in refused(server, url.format(host=host.url, files=files))


def test_another_host_is_never_asked(server, host):
    other = host.url.replace("127.0.0.1", "localhost") + "/cat"
    hidden = other.replace("//", "//127.0.0.1@")
    for url in (other, hidden, f"{host.url}/to/{quote(other, safe='')}"):
        assert "'localhost' is not among --allowed-media-domains" in refused(server, url)
    assert {name for name, _ in host.asked} == {"127.0.0.1"}


def test_a_fetch_holds_no_other_request(server):
    with media.host(FILE) as slow, ThreadPoolExecutor(12) as pool:
        waiting = [pool.submit(answer, server, f"{slow.url}/held") for _ in range(12)]
        media.wait_for(slow, "/held", 12)
        meanwhile = answer(server, f"{slow.url}/cat")
        assert not any(own.done() for own in waiting)
        slow.released.set()
        assert [own.result() for own in waiting] == [like(meanwhile)] * 12


def test_a_client_may_ask_for_smaller_images_only(server):
    url, key = data_url(saved(picture(*C))), "mm_processor_kwargs"
    assert answer(server, url, **{key: {"max_pixels": 3200}})[0] < answer(server, url)[0]
    assert "numbers from 1 to 16384" in refused(server, url, **{key: {"min_pixels": 10**9}})
    assert "not 'patch_size'=1" in refused(server, url, **{key: {"patch_size": 1}})
    assert "At most 2 image" in refused(server, url, url, url)


@pytest.mark.parametrize("domains", ["https://a.org", "a.org:80", "*.a.org", [" "]])
def test_a_domain_that_could_never_match_is_refused(domains):
    with pytest.raises(UnsupportedError, match="allowed_media_domains"):
        Rules.of(type("Arguments", (), {"allowed_media_domains": domains}))


def chat(llm, *parts):
    return completions(llm.chat(asking(*parts), sampling(max_tokens=4), use_tqdm=False))


def in_order(folder, *_):
    parts = "First ", data_url(FILE), " and then ", data_url(saved(picture(*C)))
    return chat(seeing.seeing_llm(folder), *parts)


def is_upright(_, llava):
    """For a class of vLLM's own, and an image that is already open."""
    llm, (raw, shown) = make_llm(llava), ODD["rotated"]
    prompts = [
        {"prompt_token_ids": [1, IMAGE, 5], "multi_modal_data": {"image": image}}
        for image in (Image.open(io.BytesIO(raw)), shown)
    ]
    turned, upright = completions(llm.generate(prompts, sampling(), use_tqdm=False))
    assert turned.logprobs[0] == like(upright.logprobs[0])


def keeps_to_the_rules(folder, _):
    with media.host(FILE) as host, mock.patch.dict(os.environ, _LIMITS):
        assert "1 MiB" in refusal(attempt(chat, seeing.seeing_llm(folder), f"{host.url}/large"))
        llm = seeing.seeing_llm(folder, allowed_media_domains=["127.0.0.1"])
        assert chat(llm, f"{host.url}/cat")
        other = quote(host.url.replace("127.0.0.1", "localhost") + "/cat", safe="")
        assert "is not among" in refusal(attempt(chat, llm, f"{host.url}/to/{other}"))
    assert "reads no local files" in refusal(attempt(chat, llm, Path(__file__).as_uri()))


_CHECKS = {
    "vision.chat": (in_order, "Unknown (image )?model type|KeyError: .*Transformers"),
    "serving.pictures": (is_upright, "turned.logprobs"),
    "serving.media_fetching": (keeps_to_the_rules, NOT_REFUSED),
}


def run_checks(*folders):
    return with_and_without({patch: check for patch, (check, _) in _CHECKS.items()}, *folders)


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    """No release has a class or a placeholder for it."""
    return image_text.save(tmp_path_factory.mktemp("unknown"), "qwen3_vl")


@pytest.fixture(scope="module")
def offline(unknown, tmp_path_factory):
    return fresh(run_checks, unknown, save_llava(tmp_path_factory.mktemp("llava")))


def test_a_chat_has_each_image_where_its_message_has_it(unknown, offline):
    scene = Scene("user: First {image} and then {image}assistant:", [A, C])
    case = unknown, [scene], outcome(offline["vision.chat"][0])
    assert outcome(seeing.faults({"chat": case})["chat"]) is None


@pytest.mark.parametrize("patch", _CHECKS)
def test_the_patch_is_needed(offline, patch):
    assert_needed(offline[patch], _CHECKS[patch][1])


def transformers_answer(example):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which shapes and colours do you see?"
    processor = AutoProcessor.from_pretrained(name)
    image = Image.open(io.BytesIO(runpy.run_path(example)["drawing"]()))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, **options
    )
    model = AutoModelForImageTextToText.from_pretrained(name).float()
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=48)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_example_answers_as_transformers_does():
    example = str(ROOT / "examples/picture.py")
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(fresh, transformers_answer, example, python=sys.executable)
        ours = run(sys.executable, example, "--dtype", "float32").stdout.partition("A: ")[2]
    assert ours.strip() == theirs.result().strip()
    assert "red" in ours.lower()
