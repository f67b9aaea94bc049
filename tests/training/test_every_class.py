"""`load_weights` updates a running model of any class, and refuses a wrong tensor by name."""

import json
import os

import pytest
import transformers

from support import vision
from support.architectures import CASES
from support.causal_lms import FORCED, model_of, save_causal_lm
from support.engines import attempt, make_llm, outcome, refusal
from support.native import variant
from support.process import ROOT, fresh
from support.reference import assert_matches, masked
from support.skipping import assert_needed, with_and_without
from support.updating import each_there_and_back, state_of

CLASSES = {
    **{name: case for name, case in CASES.items() if name != "falcon-alibi"},
    "qwen3": ("qwen3", {}),
    "qwen3-tied": ("qwen3", {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", {"sliding_window": 8}),
}
MULTIMODAL = {"llava": vision.save_llava, "qwen2_vl": vision.save_qwen2_vl}
#: Between them: experts, sinks, a router's buffer, a tied head, and a cache of the model's own.
BACKEND = ["qwen3_moe", "gpt_oss", "deepseek_v3", "cohere2", "mamba", "rwkv"]
if os.environ.get("TEST_UPDATE_SWEEP"):
    SWEPT = json.loads((ROOT / "docs/data/sweep.json").read_text())["models"]
    BACKEND = [row["model_type"] for row in SWEPT if row["backend"]["outcome"] == "matches"]


def check(first, second, result, reference=str):
    assert outcome(result)["not refused"] == []
    assert_matches(reference(second), result["by tensor"])
    assert_matches(reference(first), result["whole"])


def update_one_part(llava):
    state = {name: own for name, own in state_of(llava).items() if "language_model" in name}
    model_of(make_llm(llava)).load_weights(state)


def with_parts_missing(cases, no_projector):
    results = {**each_there_and_back(cases), "no projector": attempt(make_llm, no_projector)}
    llava = cases["llava"][0]
    return {**results, **with_and_without({"training.some_parts": update_one_part}, llava)}


def without_projector(tensors):
    return {name: own for name, own in tensors.items() if "projector" not in name}


@pytest.fixture(scope="module")
def by_class(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    pairs = {
        name: [tiny(kind, **settings), tiny(kind, seed=1, **settings)]
        for name, (kind, settings) in CLASSES.items()
    }
    pairs.update({name: [save(new(name), s) for s in (0, 1)] for name, save in MULTIMODAL.items()})
    cases = {name: (*pair, {}) for name, pair in pairs.items()}
    no_projector = variant(new("part") / "model", pairs["llava"][0], without_projector)
    results = fresh(with_parts_missing, cases, no_projector)
    return {**results, **{name: (*pair, results[name]) for name, pair in pairs.items()}}


@pytest.fixture(scope="module")
def on_backend(tmp_path_factory):
    new = tmp_path_factory.mktemp
    pairs = {kind: [save_causal_lm(new(kind), kind, seed) for seed in (0, 1)] for kind in BACKEND}
    cases = {name: (*pair, {}) for name, pair in pairs.items()}
    results = fresh(each_there_and_back, cases, env=FORCED)
    return {name: (*pair, results[name]) for name, pair in pairs.items()}


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_of_vllms_or_a_native_one(by_class, name):
    check(*by_class[name])


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_class_whose_tensors_transformers_renames(by_class, name):
    check(*by_class[name], transformers.AutoModelForImageTextToText.from_pretrained)


def test_an_update_may_leave_out_a_part_but_a_checkpoint_may_not(by_class):
    assert "multi_modal_projector" in refusal(by_class["no projector"])
    assert_needed(by_class["training.some_parts"], "not updated with 'model.language_model")


@pytest.mark.parametrize("name", BACKEND)
def test_the_backend(on_backend, name):
    check(*on_backend[name], masked)
