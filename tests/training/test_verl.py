"""Real verl, unmodified: after each sync from an FSDP actor, its rollout matches the actor.

`TEST_VERL` may name the checkout of a fork, which then takes the installed verl's place.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.engines import Failure, outcome
from support.gpu import on_bare_gpu, on_gpu
from support.on_gpu import TOLERANCES, WIDE
from support.process import fresh
from support.reference import logprobs
from support.releases import RELEASE
from support.verl_rollout import train_each
from support.vision import save_tokenizer

pytestmark = pytest.mark.skipif(not find_spec("verl"), reason="scripts/test-embedders runs these")

_HEADS = {"head_dim": 64, "num_key_value_heads": 2}
MODELS = {
    "qwen2": {},
    "qwen3": {**_HEADS, "tie_word_embeddings": True},
    "qwen3_moe": {
        **_HEADS,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    # On the backend, with a window in one layer.
    "olmo3": {
        **_HEADS,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral": {"sliding_window": 8},
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
}
ASKED = ("qwen2", "qwen3", "qwen3_moe", "olmo3")
HF, DTENSOR = {"load_format": "dummy_hf"}, {"load_format": "dummy_dtensor"}
SYNCS = {
    f"{model} {name}": (model, sync)
    for model in ASKED
    for name, sync in {"hf": HF, "dtensor": DTENSOR}.items()
}
TWO = {"tensor_model_parallel_size": 2}
PREFIXES = {"engine": {"enable_prefix_caching": True}}
#: Search-R1 and TinyZero leave these to vLLM, and train with GRPO's several samples.
FORKS = {"enable_chunked_prefill": None, "max_num_batched_tokens": None, "n": 3}
OWN_ROPE = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
ALONE = {
    **SYNCS,
    "mistral": ("mistral", DTENSOR),
    "gpt2": ("gpt2", DTENSOR),
    "as the forks": ("qwen3", FORKS),
    "another rope": ("qwen3", {"overrides": OWN_ROPE}),
    "another window": ("mistral", {"overrides": {"sliding_window": 4, "head_dim": 64}}),
    "prefixes, cache kept": ("qwen3", {**PREFIXES, "free_cache_engine": False}),
    "prefixes, cache freed": ("qwen3", {**PREFIXES, "twice": True}),
}
PAIRED = {
    **{name: (model, {**sync, **TWO}) for name, (model, sync) in SYNCS.items()},
    "as the forks": ("qwen3", {**FORKS, **TWO}),
    "an engine each": ("qwen3", DTENSOR),
}
_GRAPHS = {"enforce_eager": False, "free_cache_engine": False, "dtype": "float16"}


def without(sync, cases):
    """The simulated GPU is slow, so it takes each format on the ranks where verl's worker does."""
    return {name: case for name, case in cases.items() if not name.endswith(sync)}


#: By machine: its environment, its ranks, and its cases.
RUNS = {
    "cpu": ({}, 1, ALONE),
    "cpu, two ranks": ({}, 2, PAIRED),
    "gpu": (on_gpu(), 1, {**without("dtensor", ALONE), "graphs": ("qwen3", _GRAPHS)}),
    "gpu, two ranks": (on_gpu(), 2, without("hf", PAIRED)),
    "triton": (on_bare_gpu(), 1, {"qwen3 dtensor": SYNCS["qwen3 dtensor"]}),
}
WRONG = "wrong"
#: By patch: the machine and the case that need it, and what goes wrong without it.
NEEDED = {
    "verl.dtensor": ("cpu", "qwen3 dtensor", "Qwen3ForCausalLM are not supported"),
    "verl.portable": ("cpu", "qwen2 hf", "only support running on GPU"),
    "verl.init_device": ("cpu", "qwen2 hf", "Not support device type"),
    "verl.fresh_prefixes": ("cpu", "prefixes, cache freed", WRONG),
    "verl.captured_weights": ("gpu", "graphs", WRONG),
    "verl.outputs": ("gpu", "graphs", "_async_stopped"),
    "config.own_parts": ("cpu", "another window", WRONG),
}


@pytest.fixture(scope="module")
def folders(tiny):
    made = {kind: tiny(kind, **{**WIDE, **settings}) for kind, settings in MODELS.items()}
    for folder in made.values():
        save_tokenizer(folder)
    return made


@pytest.fixture(scope="module")
def results(folders, tmp_path_factory):
    """`results(machine)` has a result for each rank."""
    assert RELEASE == "0.6.3"
    done, path = {}, list(filter(None, [os.environ.get("TEST_VERL")]))

    def of(machine):
        if machine not in done:
            (env, ranks, cases), store = RUNS[machine], tmp_path_factory.mktemp("verl") / "store"
            cases = {name: (folders[model], own) for name, (model, own) in cases.items()}
            needed = {patch: case for patch, (own, case, _) in NEEDED.items() if own == machine}

            def run(rank):
                return fresh(train_each, cases, needed, rank, ranks, store, env=env, path=path)

            with ThreadPoolExecutor() as pool:
                done[machine] = list(pool.map(run, range(ranks)))
        return done[machine]

    return of


def errors_of(folder, settings, rounds):
    """For each round, how far the engine is from the actor, and from transformers on its own."""
    config = AutoConfig.from_pretrained(folder, **settings.get("overrides", {}))
    judge = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for own in outcome(rounds):
        for name, parameter in judge.named_parameters():
            parameter.data = torch.from_numpy(own.weights[name])
        judged = [
            logprobs(judge, ids)[-5:-1].gather(1, torch.tensor(ids[-4:])[:, None])[:, 0].tolist()
            for ids in own.sequences
        ]
        yield (torch.tensor(own.engines) - torch.tensor([own.actors, judged])).abs().max().item()


def is_right(folders, case, rounds):
    model, settings = case
    limit = TOLERANCES[settings.get("dtype", "float32")]
    return all(error < limit for error in errors_of(folders[model], settings, rounds))


@pytest.mark.parametrize(("machine", "name"), [(own, n) for own in RUNS for n in RUNS[own][2]])
def test_after_each_sync_the_rollout_matches_the_actor(results, folders, machine, name):
    case, ranks = RUNS[machine][2][name], [outcome(own[name]) for own in results(machine)]
    for rounds in ranks:
        assert is_right(folders, case, rounds)
        assert [len(own.sequences) for own in rounds] == [4 * case[1].get("n", 1)] * 2 + [4]
        before, after = (next(iter(own.weights.values())) for own in rounds[:2])
        assert abs(before - after).max() > 0.01
    if case[1].get("tensor_model_parallel_size"):
        assert [own.sequences for own in ranks[0]] == [own.sequences for own in ranks[1]]


@pytest.mark.parametrize("patch", NEEDED)
def test_the_patch_is_needed(results, folders, patch):
    machine, name, symptom = NEEDED[patch]
    [skipped] = (own[patch] for own in results(machine))
    if symptom == WRONG:
        assert not is_right(folders, RUNS[machine][2][name], skipped)
    else:
        assert isinstance(skipped, Failure)
        assert re.search(symptom, skipped.symptom), skipped.trace


def test_its_patches_wait_for_verl_to_be_imported(results):
    assert set(results("cpu")[0]["states before verl"]) == {"pending"}
