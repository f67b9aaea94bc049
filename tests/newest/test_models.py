"""This year's models, with transformers 5 beside vLLM's torch. It judges them on a newer one."""

import json
import os
from unittest import mock

import pytest

from support import on_gpu, quantisers
from support.adapters import requests_for, write_adapter
from support.awq import AWQ, quantised
from support.causal_lms import FORCED, model_of, path_of, run_on_backend
from support.engines import (
    Failure,
    attempt,
    complete,
    generate_async,
    make_llm,
    outcome,
    prompts_of,
    refusal,
    sampling,
)
from support.gpu import on_bare_gpu
from support.gpu import on_gpu as with_gpu
from support.native import variant
from support.newest import beside_vllm, faults, in_judge, save_each
from support.process import ROOT
from support.releases import only_before, since
from support.skipping import assert_needed, skip_patches, with_and_without
from support.stress import crowd

PROMPTS = prompts_of(1, 17, 70)
BRIEF = {"prompts": PROMPTS, "settings": {"max_tokens": 5}}
#: By model: whose class runs it, or else the backend's path.
ROUTES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_moe", "whole qwen3_5"), "native"),
    **{"olmo2": "read", "hyperclovax": "read", "llama": "vllm", "mixtral": "vllm"},
    **dict.fromkeys(("gemma4_text", "ministral3", "minimax_m2", "glm4_moe_lite"), "paged"),
    **dict.fromkeys(("whole gemma4", "whole mistral3", "gpt_oss", "mellum"), "paged"),
    **dict.fromkeys(("qwen3_next", "falcon_h1", "lfm2", "mamba", "jamba", "zaya"), "hybrid"),
    **dict.fromkeys(("qwen4_text", "deepseek_v4"), "own cache"),
}
_WIDE = {"head_dim": 64, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_FOR_AWQ = {"head_dim": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
_TOWER = {"vision_config": {"depth": 1, "out_hidden_size": 64}}
MODELS = {
    **{name: (name, {}) for name in ROUTES},
    "whole qwen3_5": ("qwen3_5", {"text_config": "qwen3_5_text", **_TOWER}),
    "whole gemma4": ("gemma4", {"text_config": "gemma4_text"}),
    "whole mistral3": ("mistral3", {"text_config": "ministral3"}),
    "two stages": ("gemma4_text", {"num_kv_shared_layers": 0}),
    "wide qwen3_5": ("qwen3_5_moe_text", {**_WIDE, "num_experts_per_tok": 4}),
    "wide experts": ("glm4_moe", {**_FOR_AWQ, "num_experts_per_tok": 4}),
}
_CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16, "max_num_seqs": 6}
_SWAP = {"preemption_mode": "swap", "use_v2_block_manager": True, "max_num_seqs": 6}
#: Those for which vLLM has gained a class since 0.6.2, on which the sweep was run.
GAINED = {"olmo2"} if since("0.6.5") else set()
_PREFIXES = {"enable_prefix_caching": True, "num_gpu_blocks_override": 15 if since("0.6.3") else 24}
#: A name that ends in "forced" goes through the backend.
CROWDS = {
    "native, chunked": ("qwen3_5_text", _CHUNKS),
    "native, swapped": ("qwen3_5_text", _SWAP),
    "chunked, forced": ("qwen3_5_text", _CHUNKS),
    "beside attention, swapped": ("falcon_h1", _SWAP),
    "no attention, chunked": ("mamba", _CHUNKS),
    "shared keys, prefixes": ("gemma4_text", _PREFIXES),
}
RANKS = {"native": "qwen3_5_moe_text", "experts": "minimax_m2", "hybrid": "qwen3_next"}
STAGES = {"native": "qwen3_5_text", "hybrid": "lfm2", "inputs by layer": "two stages"}
#: A model, its format, and the engine's arguments.
QUANTISED = {
    "native hybrid": ("qwen3_5_moe_text", "fp8-block", {"tensor_parallel_size": 2}),
    "renamed experts": ("minimax_m2", "w4a16", {}),
    "hybrid": ("lfm2", "gptq-4-act-order", {}),
    "mxfp4": ("gpt_oss", "gpt-oss", {}),
}
_ATTENTION = "[qkvo]_proj"
ADAPTERS = {
    "native": ("qwen3_5_text", rf"{_ATTENTION}|in_proj_\w+|out_proj|down_proj"),
    "native experts": ("qwen3_moe", _ATTENTION),
    "hybrid, forced": ("qwen3_5_text", rf"{_ATTENTION}|in_proj_\w+|out_proj|down_proj"),
    "beside experts": ("glm4_moe_lite", r"kv_b_proj|o_proj|(mlp|shared_experts)\.up_proj"),
}
_GPU = {"counted": None, "settings": {"max_tokens": 4}}
ON_CUDA = {
    "native": ("wide qwen3_5", {}),
    "chunked, forced": ("wide qwen3_5", on_gpu.FEATURES["chunked"]),
    "one shape of cache": ("gemma4_text", {}),
    "awq": ("awq", {"dtype": "float16", "quantization": "awq"}),
}
ON_TRITON = {
    "native": ("wide qwen3_5", {}),
    "shapes by layer": ("gemma4_text", {}),
    "captured before any prompt": ("qwen3_next", {}),
}


def routed(name, function, *args, **kwargs):
    with mock.patch.dict(os.environ, FORCED if name.endswith("forced") else {}):
        return attempt(function, *args, **kwargs)


def with_adapter(model, adapter):
    """Requests with the adapter and without, in the same steps."""
    llm = make_llm(model, enable_lora=True, max_num_seqs=4)
    results = complete(llm, PROMPTS * 2, requests_for([adapter] * 3 + [None] * 3), max_tokens=4)
    return results[:3], results[3:]


def states_after_many(model):
    """How many sequences have a state after each round. The last request's end is not yet told."""
    llm, counts = make_llm(model, max_num_seqs=4, enable_prefix_caching=True), []
    for seed in range(5):
        complete(llm, prompts_of(*[5] * 9, seed=seed), max_tokens=3, n=2, temperature=1)
        complete(llm, prompts_of(3), max_tokens=1)
        counts.append(len(model_of(llm).slots))
    return counts


def blocks_with_free_memory(model, free, **arguments):
    with mock.patch("vllm_hijack.runtime.device.free_host_memory", return_value=free):
        llm = make_llm(model, max_num_seqs=256, **arguments)
    return llm.llm_engine.cache_config.num_gpu_blocks


def beams(model):
    with mock.patch.dict(os.environ, VLLM_ALLOW_DEPRECATED_BEAM_SEARCH="1"):
        params = sampling(use_beam_search=True, n=2)
    make_llm(model).generate({"prompt_token_ids": PROMPTS[1]}, params)


def updated(first, second):
    """Start on one checkpoint, and take the other's state dict, with its stacked experts."""
    from transformers import AutoModelForCausalLM

    llm = make_llm(first)
    model_of(llm).load_weights(AutoModelForCausalLM.from_pretrained(second).state_dict())
    return complete(llm, PROMPTS, max_tokens=3)


def held(model):
    llm = make_llm(model)
    [caches] = llm.llm_engine.model_executor.driver_worker.kv_cache
    kinds = {type(module).__mro__[1].__name__ for module in model_of(llm).modules()}
    names = [name for name, _ in model_of(llm).named_parameters()]
    return {"caches": [own.shape[-2:] for own in caches], "kinds": kinds, "names": names}


def has_caches_by_layer(folders):
    assert len(set(held(folders["gemma4_text"])["caches"])) == 2


def on_the_host(folders):
    def each(kind, function, cases, **common):
        for name, (model, arguments) in cases.items():
            results[kind, name] = routed(name, function, folders[model], **common, **arguments)

    results = {}
    each("route", run_on_backend, {name: (name, {}) for name in ROUTES}, **BRIEF)
    each("crowd", crowd, CROWDS, seed=1)
    packed = {name: (("quantised", name), own[2]) for name, own in QUANTISED.items()}
    each("quantised", run_on_backend, packed, **BRIEF)
    ranks, stages = ({k: (v, {}) for k, v in own.items()} for own in (RANKS, STAGES))
    each("ranks", run_on_backend, ranks, tensor_parallel_size=2, **BRIEF)
    each("stages", generate_async, stages, pipeline_parallel_size=2, **BRIEF)
    adapters = {k: (v[0], {"adapter": folders["adapter", k]}) for k, v in ADAPTERS.items()}
    each("adapter", with_adapter, adapters)
    for name in ("native", "forced"):
        results["update", name] = routed(name, updated, folders["other"], folders["qwen3_moe"])
    for name, function, model, arguments in (
        ("states", states_after_many, "qwen3_5_text", {}),
        ("prefixes", run_on_backend, "lfm2", {"enable_prefix_caching": True, **BRIEF}),
        ("beams", beams, "lfm2", {}),
        ("cut", make_llm, "gemma4_text", {"pipeline_parallel_size": 2}),
        ("held", held, "whole gemma4", {}),
        ("experts", held, "minimax_m2", {}),
        ("room", blocks_with_free_memory, "qwen3_5_text", {"free": 4 << 20}),
        ("no room", blocks_with_free_memory, "qwen3_5_text", {"free": 1 << 18}),
    ):
        results[name] = attempt(function, folders[model], **arguments)
    return {**results, **with_and_without({"registry.layer_caches": has_caches_by_layer}, folders)}


def on_a_gpu(folders, cases):
    results = {}
    for name, (model, arguments) in cases.items():
        if name == "captured before any prompt":  # as none is run to measure the memory
            skip_patches("executor.gpu_worker")
        results[name] = routed(name, on_gpu.run, folders[model], **_GPU, **arguments)
    return results


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("newest")
    made = {name: outcome(own) for name, own in in_judge(save_each, str(root), MODELS).items()}
    for name, (model, targets) in ADAPTERS.items():
        own = tmp_path_factory.mktemp("adapter")
        made["adapter", name], made["merged", name] = write_adapter(own, made[model], targets)

    def halved(tensors):
        return {name: tensor / 2 for name, tensor in tensors.items()}

    def but_for_a_layer(change):
        """As quantisers leave some layers out."""
        name = "model.layers.0.mlp.up_proj.weight"
        return lambda own: {name: own[name], **change({k: own[k] for k in own if k != name})}

    for name, (model, form, _) in QUANTISED.items():
        both = quantisers.save(tmp_path_factory.mktemp("quantised"), made[model], form)
        made["quantised", name], made["meant", name] = both
    made["other"] = variant(root / "other", made["qwen3_moe"], halved)
    plain, (packed, rounded) = made["wide experts"], map(quantised, (True, False))
    made["awq"] = variant(root / "awq", plain, but_for_a_layer(packed), quantization_config=AWQ)
    made["dequantised"] = variant(root / "dequantised", plain, but_for_a_layer(rounded))
    return made


@pytest.fixture(scope="module")
def results(folders):
    found = beside_vllm(on_the_host, folders)
    for kind, cases, env in (("cuda", ON_CUDA, with_gpu()), ("triton", ON_TRITON, on_bare_gpu())):
        runs = beside_vllm(on_a_gpu, folders, cases, env=env)
        found.update({(kind, name): run for name, run in runs.items()})
    return found


@pytest.fixture(scope="module")
def judged(folders, results):
    """`judged(key)` asserts that the result is transformers', and returns it."""
    cases = {}

    def add(key, model, pick=lambda run: run.completions, **options):
        result = results[key[:2] if isinstance(key, tuple) else key]
        if not isinstance(result, Failure):
            cases[key] = folders[model], pick(result), options

    for name in ROUTES:
        add(("route", name), name)
    for name, (model, _) in CROWDS.items():
        add(("crowd", name), model, lambda own: own[0], greedy=False)
    for name in QUANTISED:
        add(("quantised", name), ("meant", name))
    for name in RANKS:
        add(("ranks", name), RANKS[name])
    for name, model in STAGES.items():
        add(("stages", name), model, list)
    for name, (model, _) in ADAPTERS.items():
        add(("adapter", name), ("merged", name), lambda own: own[0])
        add(("adapter", name, "without"), model, lambda own: own[1])
    for name in ("native", "forced"):
        add(("update", name), "qwen3_moe", list)
    for kind, runs in (("cuda", ON_CUDA), ("triton", ON_TRITON)):
        for name, (model, _) in runs.items():
            add((kind, name), model)
    add(("cuda", "awq"), "dequantised", greedy=False, tolerance=on_gpu.TOLERANCES["float16"])
    add("prefixes", "lfm2")
    found = in_judge(faults, cases)

    def check(*key):
        key = key if key[1:] else key[0]
        result = outcome(results[key[:2] if isinstance(key, tuple) else key])
        outcome(found[key])
        return result

    return check


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_checkpoint_matches_its_dequantised_weights(judged, name):
    judged("quantised", name)


@pytest.mark.parametrize("name", ROUTES)
def test_it_matches_transformers_by_the_best_route(judged, name):
    assert path_of(judged("route", name)) == ("vllm" if name in GAINED else ROUTES[name])


@pytest.mark.parametrize("name", CROWDS)
def test_forks_chunks_preemption_and_aborts_change_no_result(judged, name):
    _, preemptions = judged("crowd", name)
    assert preemptions


@pytest.mark.parametrize("name", RANKS)
def test_two_ranks(judged, name):
    run = judged("ranks", name)
    assert name == "native" or run.plan["splits"]


@pytest.mark.parametrize("name", STAGES)
def test_two_stages(judged, name):
    assert len(judged("stages", name)) == len(PROMPTS)


def test_stages_that_would_share_keys_are_refused(results):
    assert "can't be cut there" in refusal(results["cut"])


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_reaches_its_own_requests_only(judged, name):
    adapted, plain = judged("adapter", name)
    judged("adapter", name, "without")
    assert adapted[-1].logprobs != plain[-1].logprobs


@pytest.mark.parametrize("name", ["native", "forced"])
def test_a_trainers_stacked_experts_are_taken(judged, name):
    assert len(judged("update", name)) == len(PROMPTS)


@pytest.mark.parametrize("name", ON_CUDA)
def test_on_vllms_kernels(judged, name):
    assert judged("cuda", name).replayed == (name != "awq")


@pytest.mark.parametrize("name", ON_TRITON)
def test_on_the_triton_kernels(judged, name):
    assert judged("triton", name).replayed


def test_prefix_caching_is_turned_off_with_one_line(judged):
    [line] = [own for own in judged("prefixes").log.splitlines() if "prefix" in own]
    assert "runs without enable_prefix_caching, because its recurrent state" in line


def test_states_are_let_go(results):
    assert outcome(results["states"]) == [1] * 5


def test_states_count_in_the_memory_budget(results):
    from vllm_hijack.core.packs import load_packs
    from vllm_hijack.core.profile_file import load_profile

    # One layer of each kind: 4 heads of 8 by 8, 3 earlier rows of 64, and 2 heads of 16.
    states, block = 256 * 4 * (4 * 8 * 8 + 3 * 64), 16 * 2 * 2 * 16 * 4
    share = 0.9 * load_profile("cpu", load_packs()).defaults.kv_cache_share
    assert outcome(results["room"]) == int(((4 << 20) - states) * share) // block
    assert "Lower max_num_seqs" in refusal(results["no room"])


@only_before("0.6.3", "beam search is a loop over requests")
def test_beams_within_the_engine_are_refused(results):
    assert "can't take use_beam_search" in refusal(results["beams"])


def test_the_backend_holds_vllms_layers_and_no_more_than_it_needs(results):
    own = outcome(results["held"])
    assert own["caches"] == [(2, 16), (1, 32)]  # of four layers, the last two share these
    assert {"LinearBase", "ParallelLMHead"} <= own["kinds"]
    assert not [name for name in own["names"] if "tower" in name]
    assert "FusedMoE" in outcome(results["experts"])["kinds"]


def test_the_patch_is_needed(results):
    assert_needed(results["registry.layer_caches"], "== 2")


def test_the_kept_sweep_has_no_wrong_result_and_agrees_with_these_runs(results):
    rows = json.loads((ROOT / "docs/data/sweep5.json").read_text())["models"]
    rows = {row["model_type"]: row for row in rows}
    assert len(rows) == 204
    assert not [name for name, row in rows.items() if row["outcome"] in ("wrong", "fails")]
    assert sum(row["outcome"] == "matches" for row in rows.values()) >= 185
    for name in rows.keys() & ROUTES.keys() - GAINED:
        assert rows[name]["path"] == path_of(outcome(results["route", name]))
