"""Architectures that vLLM lacks, on the Transformers backend, against transformers."""

import json
import os

import pytest

from support.causal_lms import FORCED, run_each, save_causal_lm
from support.engines import SMOLLM, outcome, prompts_of, refusal
from support.process import ROOT, fresh
from support.reference import assert_matches

CAPTURED = [
    "apertus",
    "arcee",
    "bitnet",
    "cohere2",
    "ernie4_5",
    "exaone4",
    "gemma3_text",
    "glm",
    "glm4",
    "helium",
    "hunyuan_v1_dense",
    "ministral",
    "modernbert-decoder",
    "olmo2",
    "olmo3",
    "qwen3",
    "seed_oss",
    "smollm3",
    "vaultgemma",
]
EXPERTS = [
    "deepseek_v3",
    "dots1",
    "ernie4_5_moe",
    "flex_olmo",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "granitemoeshared",
    "hunyuan_v1_moe",
    "longcat_flash",
    "qwen3_moe",
]
#: With a word of the reason that the log gives.
OWN_CACHE = {
    "codegen": "attention interface",
    "gpt_neo": "attention interface",
    "lfm2": "outside attention",
    "llama4_text": "mask",
    "mamba": "attention interface",
    "qwen3_next": "outside attention",
    "recurrent_gemma": "recomputes",
}
VARIANTS = {
    "not a decoder": ("bert", {"is_decoder": False}),
    "scale by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "one chunk": ("llama4_text", {"attention_chunk_size": 256}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    cases = {**{name: (name, {}) for name in [*CAPTURED, *EXPERTS, *OWN_CACHE]}, **VARIANTS}
    return {
        name: save_causal_lm(tmp_path_factory.mktemp(model_type), model_type, **settings)
        for name, (model_type, settings) in cases.items()
    }


@pytest.fixture(scope="module")
def runs(folders):
    cases = {
        name: {"model": folder, "prompts": prompts_of(1, 17, 40), "settings": {"max_tokens": 9}}
        for name, folder in folders.items()
    }
    cases[SMOLLM] = {"model": SMOLLM, "prompts": prompts_of(3, 20), "settings": {"max_tokens": 6}}
    return fresh(run_each, cases, env=FORCED)


@pytest.mark.parametrize("name", [*CAPTURED, *EXPERTS])
def test_it_matches_on_the_paged_cache(folders, runs, name):
    run = outcome(runs[name])
    assert run.plan["layers"], run.log
    assert_matches(folders[name], run.completions)
    if name == "gpt_oss" and os.environ.get("TEST_TRANSFORMERS") == "4.55":
        return  # there it computes every expert, and so never waits
    assert ("synchronises with the host" in run.log) == (name in EXPERTS)
    assert ("can be captured" in run.log) == (name in CAPTURED)


@pytest.mark.parametrize("name", OWN_CACHE)
def test_it_matches_on_its_own_cache_and_the_log_says_why(folders, runs, name):
    run = outcome(runs[name])
    assert_matches(folders[name], run.completions)
    for words in ("slower path", OWN_CACHE[name], "runs eagerly"):
        assert words in run.log
    assert ("recomputes" in run.log) == (name == "recurrent_gemma")


def test_the_cases_have_what_they_are_there_for(runs):
    def of(name, key):
        return {layer[key] for layer in outcome(runs[name]).plan["layers"]}

    assert of("gemma3_text", "window") == of("gpt_oss", "window") == {8, None}
    assert of("gpt_oss", "sinks") == {True}
    assert of("vaultgemma", "soft_cap") == {2.0}
    assert (of("deepseek_v3", "key_size"), of("deepseek_v3", "value_size")) == ({24}, {12})


def test_the_config_decides_the_path_and_not_the_class(folders, runs):
    assert "formula of its own" in outcome(runs["scale by layer"]).log
    assert outcome(runs["one chunk"]).plan["layers"]
    for name in ("scale by layer", "one chunk"):
        assert_matches(folders[name], runs[name].completions)
    assert "BertLMHeadModel is not causal" in refusal(runs["not a decoder"])


def test_llama_4_computes_routed_experts_only(folders):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    from vllm_hijack.models.backend.experts import run_routed_only

    block = (
        AutoModelForCausalLM.from_pretrained(folders["llama4_text"]).model.layers[0].feed_forward
    )
    tokens, results = torch.randn(1, 9, 64), []
    for _ in range(2):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            output = block(tokens)[0]
        results.append((output, sum(counter.get_flop_counts()["Llama4TextMoe.experts"].values())))
        run_routed_only(block)
    (expected, every), (output, routed) = results
    torch.testing.assert_close(output, expected)
    assert routed == every * 2 // 4  # two experts of four


def test_real_weights_match(runs):
    assert len(outcome(runs[SMOLLM]).plan["layers"]) == 30
    assert_matches(SMOLLM, runs[SMOLLM].completions)


def test_the_kept_sweep_covers_transformers_and_agrees_with_these_runs(runs):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    rows = json.loads((ROOT / "docs/data/sweep.json").read_text())["models"]
    assert not [row for row in rows if row["outcome"] in ("wrong", "fails")]
    rows = {row["model_type"]: row["backend"] for row in rows}
    assert set(rows) == set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert not [name for name, row in rows.items() if row["outcome"] in ("wrong", "fails")]
    for name in [*CAPTURED, *EXPERTS, *OWN_CACHE]:
        assert (rows[name]["path"] == "paged") == bool(outcome(runs[name]).plan["layers"])
