"""On the simulated GPU, what stock vLLM gets right stays the same, and costs no more."""

import pytest

from support.adapters import save_adapter
from support.architectures import ARCHITECTURES, CASES
from support.checkpoints import edit_json, save_tiny
from support.engines import outcome
from support.gpu import on_gpu
from support.on_gpu import (
    BACKENDS,
    FEATURES,
    SWEEP,
    WIDE,
    assert_right,
    grows,
    is_right,
    on_and_off,
    run_each,
    selected,
)
from support.process import fresh
from support.releases import since

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
#: Keys as the published checkpoints have them, without which stock vLLM can't load these.
AS_PUBLISHED = {
    **{name: {"num_key_value_heads": ...} for name in ("bloom", "gpt2", "gpt_neox", "gptj", "opt")},
    "deepseek_v2": {
        **{"moe_layer_freq": 1, "n_group": 1, "topk_group": 1},
        **{"rope_scaling": _YARN, "scoring_func": "softmax"},
    },
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"head_dim": 64},
    "mixtral": {"head_dim": 64},
    "persimmon": {"num_key_value_heads": ...},
    "phi": {"n_inner": 96},
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
}
#: Windows that no prompt here fills. `test_added.py` has those that stock gets wrong.
WIDE_WINDOWS = {
    name: {"sliding_window": 64} for name in ("gemma2", "mistral", "phi3", "starcoder2")
}
#: Triton's interpreter takes seconds for each, so CI runs them on one backend.
EXPERTS = ("dbrx", "deepseek_v2", "mixtral", "olmoe", "phimoe", "qwen2_moe")


def widened(name):
    """The case, with two heads of a size that the kernels take."""
    kind, own = CASES[name]
    settings = {**WIDE, **own, **WIDE_WINDOWS.get(name, {})}
    settings["hidden_size"] = 64 * settings["num_attention_heads"]
    if own.get("num_key_value_heads") in (2, 4):
        settings["num_key_value_heads"] = own["num_key_value_heads"] // 2
    if "head_dim" in own:
        settings["head_dim"] = 96
    if kind == "deepseek_v2" and since("0.7.0"):  # its heads are no longer padded
        settings.update(qk_nope_head_dim=48, qk_rope_head_dim=16)
    if "short_factor" in (scaling := own.get("rope_scaling") or {}):
        factors = {key: scaling[key] * 4 for key in ("short_factor", "long_factor")}
        settings["rope_scaling"] = {**scaling, **factors}
    return kind, settings


NGRAM = {"speculative_model": "[ngram]", "num_speculative_tokens": 3, "ngram_prompt_lookup_max": 2}
SAMPLED = {"temperature": 1, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
_V2 = {"use_v2_block_manager": True}
#: What only Llama is run with, since the model makes no difference.
ENGINES = {
    **FEATURES,
    "adapter": {"enable_lora": True},
    "adapter on two ranks": {"enable_lora": True, "tensor_parallel_size": 2},
    "multi-step prefixes": {**FEATURES["multi-step"], **FEATURES["prefixes"]},
    "v2 prefixes": {**_V2, **FEATURES["prefixes"]},
    "speculation": {**_V2, **NGRAM, "settings": {"logprobs": 0}},
    "draft": {**_V2, "num_speculative_tokens": 3, "settings": {"logprobs": 0}},
    "seeded": {"settings": SAMPLED},
    "forks": {"settings": {"temperature": 1, "n": 2}},
    "processor": {"settings": {"logits_processors": [grows]}},
    "swapped": {"preemption_mode": "swap", "num_gpu_blocks_override": 7, "swap_space": 0.01},
    "offloaded": {"cpu_offload_gb": 1e-4, "enforce_eager": True},
    "8-bit cache": {"kv_cache_dtype": "fp8", "dtype": "float16"},
}
SPECULATING = ("speculation", "draft")
#: transformers has no like of these, so on must equal off.
UNJUDGED = ("seeded", "forks", "8-bit cache", *SPECULATING)


#: CI runs these too.
PITFALLS = (
    ("qwen2-yarn", "flash-attn", "captured"),  # while the default dtype has 16 bits
    ("olmoe", "flash-attn", "eager"),  # a repair that may be needless
    ("qwen2", "flash-attn", "multi-step"),  # one round alone, where Llama's count is of three
)


def _is_run(model, backend, feature):
    if "multi-step" in feature and backend == "xformers":  # vLLM refuses that
        return False
    if "adapter" in feature and backend == "xformers":  # its kernels take no float32
        return False
    if "multi-step" in feature and model in ("mistral", "phi3", "starcoder2"):
        return since("0.6.4")  # until then, a window makes vLLM take xformers
    if (model, backend, feature) in PITFALLS:
        return True
    if model == "llama":
        return backend == "flash-attn" or feature in (*FEATURES, "v2 prefixes", "swapped")
    if SWEEP:
        return feature in (FEATURES if model in ARCHITECTURES else ("captured",))
    if model in EXPERTS:
        return (backend, feature) == ("flash-attn", "captured")
    usual = (("flash-attn", "captured"), ("xformers", "eager"))
    return model in ARCHITECTURES and (backend, feature) in usual


# transformers' eager Falcon adds the ALiBi bias twice, so it can't judge that case.
MODELS = [name for name in CASES if name != "falcon-alibi"]
RUNS = [(m, b, f) for m in MODELS for b in BACKENDS for f in ENGINES if _is_run(m, b, f)]


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    made = {}
    for name in {"llama", *(model for model, _, _ in selected(request, RUNS))}:
        kind, settings = widened(name)
        folder = save_tiny(tmp_path_factory.mktemp(kind), kind, **settings)
        made[name] = edit_json(folder, **AS_PUBLISHED.get(name, {}))
    made["adapter"], made["merged"] = save_adapter(tmp_path_factory.mktemp("lora"), made["llama"])
    return made


@pytest.fixture(scope="module")
def results(request, folders):
    cases = {}
    for model, backend, feature in selected(request, RUNS):
        own = {"model": folders[model], **BACKENDS[backend], **ENGINES[feature]}
        if "adapter" in feature:
            own["adapter"] = folders["adapter"]
        if feature == "draft":
            own["speculative_model"] = folders["merged"]
        # Through a round of multi-step, and past the end of a block.
        if model == "llama" and feature != "swapped":
            own["counted"] = (
                4 if backend == "xformers" else 1,
                4 if feature in SPECULATING else 12,
            )
        elif feature == "multi-step":  # a round's last step handles the output of them all
            own["counted"] = (1, 4)
        cases[model, backend, feature] = own
    return on_and_off(run_each, cases, timeout=7200 if SWEEP else 900)


def loses_its_scale(model, backend, feature):
    """Stock is wrong there, though within the tolerance that experts need."""
    splits = "chunked" in feature or "prefixes" in feature
    return (model, backend) == ("deepseek_v2", "xformers") and splits


def judged(folders, results, run):
    """The folder that transformers judges by, the dtype's name, and both results."""
    model, backend, feature = run
    # vLLM's kernel for experts computes in 16 bits, whatever the model's dtype.
    dtype = "float16" if model.split("-")[0] in EXPERTS else BACKENDS[backend]["dtype"]
    return folders["merged" if "adapter" in feature else model], dtype, *(r[run] for r in results)


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_on_equals_off_unless_stock_is_wrong(folders, results, run):
    folder, dtype, on, off = judged(folders, results, run)
    if run[2] not in UNJUDGED:
        assert_right(folder, on, dtype)
    if run[2] in UNJUDGED or (is_right(folder, off, dtype) and not loses_its_scale(*run)):
        assert [own.tokens for own in outcome(on).completions] == [
            own.tokens for own in outcome(off).completions
        ]
        # To the last bit, but for Bloom, where stock has another GELU than transformers.
        assert on.completions == off.completions or run[0].startswith("bloom")
        assert (on.attention, on.replayed) == (off.attention, off.replayed)
        assert all(on.cost[kind] <= off.cost[kind] for kind in off.cost), (on.cost, off.cost)


def test_stock_is_right_in_these_runs_so_that_they_compare_something(folders, results):
    wrong = {}
    for run in RUNS:
        folder, dtype, _, off = judged(folders, results, run)
        if run[2] in ("captured", "eager") and not is_right(folder, off, dtype):
            wrong[run[:2]] = getattr(off, "symptom", "")
    # xformers has no soft cap. Its classes for the other two are right in some releases only.
    unknown = {own for own in wrong if own[0] in set(ARCHITECTURES) - {"persimmon", "phimoe"}}
    assert unknown == {("gemma2", "xformers")}, wrong


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_runs_take_the_backend_and_the_graphs_that_they_name(results, backend):
    for feature in ("captured", "eager"):
        run = outcome(results[0]["llama", backend, feature])
        assert run.attention == {backend.replace("-", "_")}
        assert run.replayed == (feature == "captured")
        assert min(run.cost.values()) > 0


def test_without_the_shortcuts_a_step_takes_more_calls_than_stocks(folders, results):
    case = {"model": folders["llama"], "dtype": "float16", "counted": (1, 12)}
    [run] = fresh(run_each, {"": case}, env=on_gpu(VLLM_HIJACK_SKIP="requests.shortcuts")).values()
    assert outcome(run).cost["calls"] > results[1]["llama", "flash-attn", "captured"].cost["calls"]
