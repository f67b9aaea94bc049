"""The `triton-cpu` profile: whole engines on the kernels, in Triton's interpreter."""

import pytest

from support.engines import PROMPTS, attempt, complete, make_llm, outcome, refusal
from support.on_gpu import FEATURES, FEW_PROMPTS
from support.process import fresh, python
from support.reference import assert_matches
from support.skipping import assert_needed, with_and_without
from support.triton_models import FAMILIES, QUANTISED, mixed_adapters, save_families

PROFILE = {"VLLM_HIJACK_PROFILE": "triton-cpu"}
RUNS = [(model, feature) for model in FAMILIES for feature in ("captured", "chunked prefixes")]
RUNS.append(("llama", "two ranks"))
#: The kernels that a family must launch, beside those for attention.
KERNELS = {"llama": {"_rms_norm", "_gate"}, "mixtral": {"_multiply"}, "gpt_oss": {"_multiply"}}
REFUSED = {
    "dtype=bfloat16": {"dtype": "bfloat16"},
    "kv_cache_dtype=fp8": {"kv_cache_dtype": "fp8"},
    "num_scheduler_steps": {"num_scheduler_steps": 2},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_families(tmp_path_factory.mktemp("families"))


def generate(model, prompts=FEW_PROMPTS, **arguments):
    """Also gives each launch in the last round, as its kernel's name and its constants."""
    from unittest import mock

    from vllm_hijack.ops.triton import interpreter

    llm = make_llm(model, max_model_len=64, max_num_seqs=4, **arguments)
    results = []
    for _ in range(2 if arguments.get("enable_prefix_caching") else 1):
        with mock.patch.object(interpreter, "run", wraps=interpreter.run) as run:
            results += complete(llm, prompts, max_tokens=3)
    llm.llm_engine.model_executor.shutdown()
    return results, [(call.args[0].__name__, call.args[3]) for call in run.call_args_list]


def run_all(folders):
    # As many programs do, which is too late for `TRITON_INTERPRET`.
    import triton.language  # noqa: F401

    results = {(m, f): attempt(generate, folders[m], **FEATURES[f]) for m, f in RUNS}
    results.update(
        {(m, "quantised"): attempt(generate, folders[m, "quantised"]) for m in QUANTISED}
    )
    results["adapters"] = attempt(mixed_adapters, folders)
    results.update({k: attempt(generate, folders["llama"], **own) for k, own in REFUSED.items()})

    def launches(model, kernel):
        def check():
            assert kernel in dict(generate(folders[model], PROMPTS[:1])[1]), f"no {kernel}"

        return check

    checks = {patch: launches(*own) for patch, own in NEEDED.items()}
    return {**results, **with_and_without(checks)}


@pytest.fixture(scope="module")
def results(folders):
    return fresh(run_all, folders, env=PROFILE, timeout=900)


@pytest.mark.parametrize(("model", "feature"), RUNS)
def test_it_matches_transformers_on_the_kernels(folders, results, model, feature):
    completions, launches = outcome(results[model, feature])
    assert_matches(folders[model], completions)
    assert {name for name, _ in launches} >= {"_prepare", "_attend", *KERNELS.get(model, ())}


@pytest.mark.parametrize("model", ["llama", "qwen3", "gemma3", "mixtral"])
def test_one_kernel_lies_between_the_projection_and_attention(results, model):
    _, launches = outcome(results[model, "captured"])
    packed = [constants for name, constants in launches if name == "_prepare"]
    assert len(packed) == 2 * 3  # layers and steps
    assert all(own["TURNED"] and own["NORMS"] == (model in ("qwen3", "gemma3")) for own in packed)


@pytest.mark.parametrize("model", QUANTISED)
def test_quantised_weights_run_on_their_kernel(folders, results, model):
    completions, launches = outcome(results[model, "quantised"])
    assert_matches(folders[model, "meant"], completions)
    assert "_product" in dict(launches)


def test_each_request_gets_its_own_adapter(results):
    for merged, completion in outcome(results["adapters"]):
        assert_matches(merged, [completion])


@pytest.mark.parametrize("setting", REFUSED)
def test_what_it_lacks_is_refused_by_name(results, setting):
    assert f"The profile triton-cpu can't run this engine: {setting}" in refusal(results[setting])


NEEDED = {
    "attention.triton_backend": ("llama", "_attend"),
    "executor.triton_norm": ("llama", "_rms_norm"),
    "executor.triton_gate": ("gemma3", "_gate"),
    "executor.triton_gpt_oss": ("gpt_oss", "_multiply"),
}


@pytest.mark.parametrize("patch", NEEDED)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], f"AssertionError: no {NEEDED[patch][1]}")


def test_the_triton_profile_is_refused_by_name_without_a_gpu_or_without_triton(folders):
    code = f"""
        import sys, vllm, vllm_hijack
        for _ in range(2):
            try:
                vllm.LLM({folders["llama"]!r}, skip_tokenizer_init=True)
            except vllm_hijack.UnsupportedError as error:
                print("refused:", error)
            sys.modules["triton"] = None
            vllm_hijack.core.detect._matches = lambda *_: ["/dev/nvidia0"]
    """
    said = python(code, env={"VLLM_HIJACK_PROFILE": "triton"}).stdout.split("refused:")[1:]
    assert all("The device of the profile triton is absent" in own for own in said)
    assert len(said) == 2
    assert "torch says:" in said[0]
    assert "triton can't be imported" in said[1]
