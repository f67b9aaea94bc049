"""`vllm-hijack verify --against-stock`, on the simulated GPU."""

import json
import re

import pytest

from support.gpu import on_gpu
from support.on_gpu import WIDE
from support.process import cli
from vllm_hijack.core.errors import HijackError
from vllm_hijack.verify.stock import merged, report_of

SMALL = ["--max-num-seqs", "1", "--max-num-batched-tokens", "80", "--swap-space", "0"]


def test_it_runs_a_servers_flags_and_finds_where_stock_is_wrong(tiny, tmp_path):
    model = tiny("granite", **WIDE, attention_multiplier=0.02, num_hidden_layers=1)
    own = ["--dtype", "float32", "--max-model-len", "40", "--new-tokens", "3", "--against-stock"]
    flags = [*SMALL, "--enable-prefix-caching", "--enforce-eager", "--api-key", "s3cret"]
    done = cli("verify", model, *own, *flags, env=on_gpu(), cwd=tmp_path)
    [path] = tmp_path.glob("vllm-hijack-report-*.json")
    report = json.loads(path.read_text())
    assert path.name in done.stdout
    assert done.returncode == (not report["ok"])
    assert "s3cret" not in path.read_text()
    assert report["engine"]["enable_prefix_caching"] == "True"
    assert (report["profile"], report["devices"][0]) == ("cuda", "Simulated GPU")
    assert "attention.own_scale" in report["patches"]
    # Stock loses the model's scale after a cached prefix.
    tokens, *speeds = report["checks"]
    assert tokens["passed"]
    assert report["differences"]
    assert all(own["lead_in_transformers"] > 0 for own in report["differences"])
    assert [check["name"] for check in speeds] == ["prefill, batch of 1", "decode, batch of 1"]
    assert {len(rates) for rates in report["tokens_per_second"]["off"].values()} == {6}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--against-stock", "--no-such-flag"], 1, "can't take these flags.*--no-such-flag"),
        (["--against-stock", "--output", "absent/report.json"], 1, "can't be written"),
        (["--against-stock", "--profile", "off"], 1, "both sides would be stock"),
        (["--against-stock", "--serve"], 1, "Leave out --serve"),
        (["--output", "report.json"], 1, "--output is for --against-stock"),
        (["--enable-prefix-caching"], 2, "unrecognized arguments"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, status, words):
    done = cli("verify", tmp_path, *arguments, env=on_gpu())
    assert done.returncode == status
    assert re.search(words, done.stderr)


def side(tokens=(5, 6, 7), rates=(99, 100, 101), prompt=(1, 2), base=True, **more):
    answer = {"how": "alone", "prompt": list(prompt), "tokens": list(tokens), "base": base}
    described = {"engine": {"model": "m"}, "profile": "cuda", "devices": [], "patches": []}
    found = {"answers": [answer], "dtype": "float16", "rates": {"decode": list(rates)}}
    return {**described, **found, **more}


def cannot_load(differences):
    raise HijackError("transformers can't load m")


@pytest.mark.parametrize(
    ("on", "judge", "ok", "words"),
    [
        (side(), None, True, "all 1 answers are the same"),
        (side((5, 9, 9)), lambda _: [2.0], True, "with vllm_hijack in 1 and with stock in 0"),
        (side((5, 9, 9)), lambda _: [-0.01], True, "1 are ties"),
        (side((5, 9, 9)), lambda _: [-2.0], False, "with stock in 1"),
        (side((5, 9, 9)), lambda _: [float("nan")], False, "with stock in 1"),
        (side((5, 9, 9)), cannot_load, False, "can't load m"),
        (side((5, 9, 9), base=False), None, False, "can't judge"),
        (side((5, 6)), None, False, "can't judge"),
        (side(prompt=(1, 1, 2)), None, False, "can't judge"),
        (side(rates=(80, 90, 94)), None, False, "90 tokens a second against stock's 100 (0.90)"),
        (side(rates=(80, 90, 97)), None, True, "(0.90)"),
        (side(failure="ValueError: no"), None, False, "stock runs, and with vllm_hijack: Value"),
    ],
)
def test_the_verdict(on, judge, ok, words):
    report = report_of(on, side(), 2e-3, judge)
    assert report["ok"] is ok
    assert words in " ".join(check["detail"] for check in report["checks"])


def test_a_difference_says_what_came_before_it():
    [found] = report_of(side((5, 9, 9)), side(), 2e-3, lambda _: [1.0])["differences"]
    assert (found["after"], found["on"], found["off"]) == ([1, 2, 5], 9, 6)


def test_an_answer_that_stock_itself_varies_is_no_evidence_either_way():
    tokens, _ = report_of(side((5, 9, 9)), merged(side(), side((5, 8, 8))), 2e-3, None)["checks"]
    assert not tokens["passed"]  # since no other answer is left
    assert "1 more differ between stock's own two runs" in tokens["detail"]
