"""The `triton` profile, on a simulated GPU on which none of vLLM's compiled code loads."""

from unittest import mock

import pytest

from support.architectures import CASES
from support.causal_lms import model_of
from support.checkpoints import save_tiny
from support.engines import PROMPTS, attempt, complete, make_llm, outcome, prompts_of, refusal
from support.gpu import T4, on_bare_gpu
from support.on_gpu import FEATURES, SWEEP, assert_right, gpu_llm, run, run_each, selected
from support.process import fresh
from support.reference import assert_matches
from support.releases import only_before, only_since
from support.skipping import assert_needed, with_and_without
from support.stress import crowd
from support.triton_models import FAMILIES, QUANTISED, mixed_adapters, save_families

#: ALiBi, a soft cap, and rope that follows each sequence's length.
OTHERS = ("bloom", "gemma2", "phi3-longrope")
# transformers' eager Falcon adds the ALiBi bias twice, so it can't judge that case.
OTHERS = [name for name in CASES if name not in ("falcon-alibi", *FAMILIES)] if SWEEP else OTHERS
RUNS = [(model, "captured") for model in (*FAMILIES, *OTHERS)]
RUNS += [("gemma3", "chunked prefixes"), ("mixtral", "two ranks")]
if SWEEP:
    RUNS += [(m, f) for m in FAMILIES for f in FEATURES if f != "multi-step" and (m, f) not in RUNS]
BRIEF = {"settings": {"max_tokens": 3}, "counted": None}
EAGER = {**BRIEF, **FEATURES["eager"]}


def _follows_lengths(model):
    return "longrope" in model  # within these lengths, dynamic rope is a fixed table


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    made = {name: save_tiny(root / name, CASES[name][0], **CASES[name][1]) for name in OTHERS}
    return {**made, **save_families(root)}


def waits_in_forward(model):
    """Of prefills and decodes, alone and mixed, with no graph to forbid a wait."""
    from support.gpu.memory import COUNTS

    llm = gpu_llm(model, enforce_eager=True, **FEATURES["chunked prefixes"])
    counts = []
    model_of(llm).register_forward_pre_hook(lambda *_: counts.append(COUNTS["waits"]))
    model_of(llm).register_forward_hook(lambda *_: counts.append(COUNTS["waits"] - counts.pop()))
    complete(llm, PROMPTS[3:6], max_tokens=2)
    return counts


def split_in_a_graph(model):
    """One graph serves a context that is split, and then a short one in the same buffers."""
    from support.gpu.memory import COUNTS
    from vllm_hijack.ops.triton import attention

    sizes = {"max_model_len": 1024, "max_num_seqs": 1, "num_gpu_blocks_override": 70}
    with mock.patch.object(attention, "launch", wraps=attention.launch) as launch:
        llm = make_llm(model, enable_chunked_prefill=True, max_num_batched_tokens=128, **sizes)
    assert launch.call_args.args[0].__name__ == "_merge"
    replays = COUNTS["replays"]
    results = [complete(llm, prompts_of(length), max_tokens=3)[0] for length in (300, 5)]
    assert COUNTS["replays"] >= replays + 4
    return results


def interpreted_by_a_probe(model):
    """The kernels that ran in Triton's interpreter, after which a real GPU would compile none."""
    from vllm_hijack.ops.triton import interpreter

    with mock.patch.object(interpreter, "run", wraps=interpreter.run) as interpret:
        llm = gpu_llm(model, enforce_eager=True)
    return type(model_of(llm)).__name__, interpret.call_count


def run_all(folders, runs):
    cases = {(m, f): {"model": folders[m], **BRIEF, **FEATURES[f]} for m, f in runs}
    for (model, _), own in cases.items():
        if _follows_lengths(model):
            own.update(max_model_len=128, max_num_batched_tokens=128, prompts=PROMPTS[-2:])
    results = run_each(cases)
    if runs != RUNS:
        return results
    results["bfloat16"] = attempt(run, folders["qwen3"], dtype="bfloat16", **EAGER)
    results.update({("waits", m): attempt(waits_in_forward, folders[m]) for m in WATCHED})
    for model in QUANTISED:
        results[model, "quantised"] = attempt(
            run, folders[model, "quantised"], **BRIEF, **FEATURES["captured"]
        )
    results["probe"] = attempt(interpreted_by_a_probe, folders["ministral"])
    results["adapters"] = attempt(mixed_adapters, folders)
    with mock.patch("torch.zeros", side_effect=RuntimeError("CUDA error: no kernel image is")):
        results["old torch"] = attempt(gpu_llm, folders["long"])
    results["split"] = attempt(split_in_a_graph, folders["long"])
    sizes = {"block_size": 16, "num_gpu_blocks_override": 8, "max_num_seqs": 4, "seed": 1}
    crowded = {**FEATURES["chunked prefixes"], "use_v2_block_manager": True, **sizes}
    results["crowd"] = attempt(crowd, folders["long"], **crowded)

    def replays():
        assert run(folders["long"], PROMPTS[:1], max_num_seqs=1, **BRIEF).replayed, "no graph"

    def blocks(share):
        sizes = {"num_gpu_blocks_override": None, "gpu_memory_utilization": share}
        llm = gpu_llm(folders["long"], enforce_eager=True, **sizes)
        return llm.llm_engine.cache_config.num_gpu_blocks

    def fills_its_share():
        from support.gpu.driver import MEMORY

        block = 2 * 16 * 16 * 4  # key and value, tokens, head size, bytes
        assert 0.45 * MEMORY < blocks(0.5) * block < 0.5 * MEMORY, "not its share"

    def says_why():
        from vllm_hijack.ops.triton import rowwise

        with mock.patch.object(rowwise, "launch", side_effect=RuntimeError("no C compiler")):
            assert "no C compiler. It needs" in refusal(attempt(gpu_llm, folders["long"]))

    checks = {"executor.graphs": replays, "executor.graph_outputs": replays}
    checks.update({"executor.gpu_worker": fills_its_share, "executor.triton_start": says_why})
    return {**results, **with_and_without(checks)}


@pytest.fixture(scope="module")
def results(request, folders):
    runs = selected(request, RUNS)
    return fresh(run_all, folders, runs, env=on_bare_gpu(), timeout=7200 if SWEEP else 900)


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_on_triton_it_matches_transformers(folders, results, run):
    model, feature = run
    assert_matches(folders[model], outcome(results[run]).completions)
    assert results[run].replayed == (feature != "eager" and not _follows_lengths(model))


def test_bfloat16(folders, results):
    assert_right(folders["qwen3"], results["bfloat16"], "bfloat16")


WATCHED = ("gemma3", "mixtral", "gpt_oss")


@pytest.mark.parametrize("model", WATCHED)
def test_no_forward_waits_for_the_host(results, model):
    assert set(outcome(results["waits", model])) == {0}


def test_a_probe_on_the_host_keeps_away_from_the_interpreter(results):
    assert outcome(results["probe"]) == ("MinistralForCausalLM", 0)


def test_a_graph_gives_each_request_its_own_adapter(results):
    for merged, completion in outcome(results["adapters"]):
        assert_matches(merged, [completion])


def test_a_graph_splits_a_context_by_its_length_at_the_time(folders, results):
    assert_matches(folders["long"], results["split"])


def test_forks_preemption_and_aborts_change_no_result(folders, results):
    completions, preemptions = outcome(results["crowd"])
    assert preemptions
    assert_matches(folders["long"], completions, greedy=False)


def test_a_torch_that_is_too_old_for_the_gpu_is_refused_with_the_fix(results):
    assert "has no kernels for this GPU. Install a later torch" in refusal(results["old torch"])


SYMPTOMS = {
    "executor.graphs": "no graph",
    "executor.graph_outputs": "no attribute 'weak_ref_tensor'",
    "executor.gpu_worker": "not its share",
    "executor.triton_start": "assert result.kind == .UnsupportedError",
}


@pytest.mark.parametrize("patch", SYMPTOMS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], SYMPTOMS[patch])


@only_since("0.6.5", "its platform imports no kernels")
@only_before("0.7.0", "it finds its platform only when asked")
def test_without_its_patch_vllm_needs_its_kernels_to_be_imported():
    env = on_bare_gpu(VLLM_HIJACK_SKIP="dependencies.no_kernels")
    with pytest.raises(AssertionError, match=r"import of vllm\._C halted"):
        fresh(run, "a model", env=env)


def test_a_t4_refuses_bfloat16_and_runs_gemma_3_in_float32(folders):
    own = {"model": folders["gemma3"], "prompts": PROMPTS[:1], **EAGER}
    cases = {name: {**own, "dtype": name} for name in ("bfloat16", "auto")}
    results = fresh(run_each, cases, env=on_bare_gpu(card=T4))
    assert "This GPU has no bfloat16" in refusal(results["bfloat16"])
    assert_right(folders["gemma3"], results["auto"], "float32")


@pytest.mark.parametrize("model", QUANTISED)
def test_quantised_weights_are_captured_unless_they_are_experts(folders, results, model):
    assert_right(folders[model, "meant"], results[model, "quantised"], "float32")
    assert bool(results[model, "quantised"].replayed) == (model == "llama")
