"""What vllm_hijack adds or repairs matches transformers on the simulated GPU."""

import pytest

from support.adapters import save_adapter
from support.awq import AWQ, quantised
from support.causal_lms import hijack_log, model_of, save_causal_lm
from support.checkpoints import save_tiny
from support.engines import attempt, complete, outcome, prompts_of
from support.gpu import T4, on_gpu
from support.native import GEMMA3, QWEN3, WINDOW, save, variant
from support.on_gpu import (
    BACKENDS,
    FEATURES,
    SWEEP,
    WIDE,
    Run,
    assert_right,
    error_of,
    gpu_llm,
    reset_groups,
    run,
    run_each,
    selected,
)
from support.process import fresh
from support.releases import since
from support.skipping import assert_needed, until, with_and_without
from support.stress import crowd

_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_CAPPED = {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0, "head_dim": 64}
#: On vLLM's own classes.
REPAIRED = {
    "gemma2": {**_CAPPED, "sliding_window": WINDOW},
    "granite": {"attention_multiplier": 0.4},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": _WINDOWS,
    "starcoder2": {"sliding_window": 32},  # whole blocks, which the first block manager gets right
}
#: On the Transformers backend.
BACKEND = {
    "gpt_oss": {},
    "vaultgemma": {},
    "ministral": {},
    "arcee": {"head_dim": 80},  # padded to 96
    "deepseek_v3": {},
    "lfm2": {},
}
MODELS = ("qwen3", "gemma3", *REPAIRED, *BACKEND)
_V2 = {"use_v2_block_manager": True}
ENGINES = {
    **FEATURES,
    "adapter": {"enable_lora": True},
    "speculation": {
        **_V2,
        "speculative_model": "[ngram]",
        "num_speculative_tokens": 3,
        "ngram_prompt_lookup_max": 2,
        "disable_logprobs_during_spec_decoding": False,
        "enforce_eager": True,
    },
}


def _is_run(model, backend, feature):
    flash, native = backend == "flash-attn", model in ("qwen3", "gemma3")
    if feature in ("multi-step", "adapter") and not flash:  # vLLM has neither there
        return False
    if feature == "adapter":
        return native
    if model == "lfm2":  # it keeps its own cache
        return feature == "captured"
    if SWEEP:
        return True
    if model in ("gemma3", "gpt_oss"):
        return flash or feature in ("captured", "chunked prefixes", "two ranks")
    if (model, feature) == ("mistral", "captured"):
        return True
    return feature == ("captured" if flash else "chunked")


RUNS = [(m, b, f) for m in MODELS for b in BACKENDS for f in ENGINES if _is_run(m, b, f)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("added")
    made = {
        "qwen3": save(root / "qwen3", QWEN3, head_dim=64, **_WINDOWS),
        "gemma3": save(root / "gemma3", GEMMA3, head_dim=64, num_hidden_layers=2),
        "short": save(root / "short", QWEN3, head_dim=64),
        "llama": save_tiny(root / "llama", "llama", **WIDE),
        "long window": save_tiny(
            root / "long", "mistral", **WIDE, sliding_window=512, max_position_embeddings=1024
        ),
    }
    made.update({k: save_tiny(root / k, k, **WIDE, **own) for k, own in REPAIRED.items()})
    made.update({k: save_causal_lm(root / k, k, **own) for k, own in BACKEND.items()})
    for name in ("qwen3", "gemma3"):
        made[name, "adapter"], made[name, "merged"] = save_adapter(root / f"{name}+", made[name])
    sized = save(root / "sized", QWEN3, head_dim=64, hidden_size=64)
    made["awq"] = variant(root / "awq", sized, quantised(packed=True), quantization_config=AWQ)
    made["dequantised"] = variant(root / "dequantised", sized, quantised(packed=False))
    return made


def dtype_of(model, backend):
    return (
        "bfloat16" if (model, backend) == ("gemma3", "flash-attn") else BACKENDS[backend]["dtype"]
    )


def second_turn(folder):
    """How many tokens of a chat's second turn are not found in the cache."""
    llm = gpu_llm(folder, dtype="float16", max_model_len=192, max_num_batched_tokens=192, **MULTI)
    [first] = complete(llm, prompts_of(40), max_tokens=80)
    prompt, computed = first.prompt + first.tokens + prompts_of(12)[0], []
    model = model_of(llm)
    model.register_forward_pre_hook(lambda *a: computed.append(a[2]["positions"]), with_kwargs=True)
    complete(llm, [prompt], max_tokens=1)
    return len(computed[0])


CROWDS = (("qwen3", "float16"), ("granite", "float32"))
MULTI = {**FEATURES["multi-step"], **FEATURES["prefixes"]}


def long_window(folder, **arguments):
    import vllm  # noqa: F401  (it sets up logging)

    with hijack_log() as lines:
        sizes = {"max_model_len": 600, "max_num_batched_tokens": 600, "enforce_eager": True}
        result = run(folder, prompts_of(530), dtype="float16", **sizes, **_V2, **arguments)
    return result, "\n".join(lines)


def run_all(folders, runs):
    cases = {}
    for model, backend, feature in runs:
        own = {"model": folders[model], "dtype": dtype_of(model, backend), **ENGINES[feature]}
        adapter = folders[model, "adapter"] if feature == "adapter" else None
        cases[model, backend, feature] = {**own, "adapter": adapter, "counted": None}
    cases["8 bits"] = {"model": folders["qwen3"], "dtype": "float16", "kv_cache_dtype": "fp8"}
    cases["awq"] = {"model": folders["awq"], "dtype": "float16", "quantization": "awq"}
    results = run_each(cases)
    if runs != RUNS:
        return results
    for model, dtype in CROWDS:
        sizes = {"block_size": 16, "num_gpu_blocks_override": 8, "max_num_seqs": 4}
        own = {**FEATURES["chunked prefixes"], **_V2, **sizes, "dtype": dtype, "seed": 1}
        reset_groups()
        results["crowd", model] = attempt(crowd, folders[model], **own)
    results["second turn"] = attempt(second_turn, folders["llama"])
    results["long"] = attempt(long_window, folders["long window"])
    results["exact"] = attempt(long_window, folders["long window"], disable_sliding_window=True)

    def as_before(model, feature):
        def check():
            again = run(folders[model], dtype="float32", counted=None, **ENGINES[feature])
            assert again.completions == results[model, "xformers", feature].completions

        return check

    def starts():
        sizes = {"max_num_seqs": 1, "max_model_len": 32, "max_num_batched_tokens": 64}
        gpu_llm(folders["short"], enforce_eager=True, **sizes)

    checks = {
        "attention.gpu_windows": as_before("mistral", "captured"),
        "attention.own_scale": as_before("granite", "chunked"),
        "attention.soft_cap": as_before("gemma2", "chunked"),
        "executor.profile_positions": starts,
    }
    return {**results, **with_and_without(checks)}


@pytest.fixture(scope="module")
def results(request, folders):
    runs = selected(request, RUNS)
    return fresh(run_all, folders, runs, env=on_gpu(), timeout=7200 if SWEEP else 900)


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_it_matches_transformers(folders, results, run):
    model, backend, feature = run
    folder = folders[model, "merged"] if feature == "adapter" else folders[model]
    assert_right(folder, results[run], dtype_of(model, backend))


def test_only_the_layers_that_need_it_leave_vllms_attention(results):
    for backend, kinds in (
        ("flash-attn", {"flash_attn"} if since("0.6.5") else {"flash_attn", "flash"}),
        ("xformers", {"xformers", "paged"}),
    ):
        run = outcome(results["gemma3", backend, "captured"])
        assert run.attention == kinds
        assert run.replayed


def test_a_window_works_over_an_8_bit_cache(folders, results):
    assert outcome(results["8 bits"]).attention == {"xformers", "paged"}
    assert error_of(folders["qwen3"], results["8 bits"]) < 0.2


def test_an_awq_checkpoint_gives_its_dequantised_model(folders, results):
    assert_right(folders["dequantised"], results["awq"], "float16")


@pytest.mark.parametrize(("model", "dtype"), CROWDS)
def test_forks_preemption_and_aborts_change_no_result(folders, results, model, dtype):
    completions, preemptions = outcome(results["crowd", model])
    assert preemptions
    assert_right(folders[model], Run(completions), dtype)


def test_multi_step_leaves_a_turns_blocks_in_the_prefix_cache(results):
    assert outcome(results["second turn"]) == 20


def test_a_long_window_stays_vllms_with_a_warning_and_can_be_made_exact(folders, results):
    stock, log = outcome(results["long"])
    assert stock.attention == {"flash_attn" if since("0.6.4") else "xformers"}
    assert "pass disable_sliding_window" in log
    exact, log = outcome(results["exact"])
    assert exact.attention == {"flash_attn" if since("0.6.5") else "flash"}
    assert "pass disable_sliding_window" not in log
    assert_right(folders["long window"], exact, "float16")


SYMPTOMS = {
    "attention.gpu_windows": "assert again.completions ==",
    "attention.own_scale": "assert again.completions ==",
    "attention.soft_cap": "XFormers does not support.* soft capping|assert again.completions ==",
    "executor.profile_positions": until("0.8.0", "an illegal address"),
}


@pytest.mark.parametrize("patch", SYMPTOMS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], SYMPTOMS[patch])


def test_on_a_t4(folders):
    cases = {
        "gpt_oss": {"model": folders["gpt_oss"], "dtype": "float16", **FEATURES["prefixes"]},
        "gemma3": {"model": folders["gemma3"], "dtype": "auto"},  # which can't be bfloat16 here
    }
    results = fresh(run_each, cases, env=on_gpu(card=T4))
    assert_right(folders["gpt_oss"], results["gpt_oss"], "float16")
    assert_right(folders["gemma3"], results["gemma3"], "float32")
    assert results["gpt_oss"].attention == {"paged"}
