"""Engines on the native CPU kernels: which kernels run, and that nothing is passed over."""

import copy
import os
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from support import reference
from support.engines import PROMPTS, attempt, complete, make_llm, outcome, sampling
from support.kernels import only_on_x86
from support.process import cli, fresh, report
from support.reference import assert_matches
from support.skipping import assert_needed, with_and_without
from vllm_hijack.ops.cpu import library

pytestmark = only_on_x86
FUSED = {"layers", "linear", "norm"}
#: By model type: the kernels that run it.
KERNELS = {
    **dict.fromkeys(("llama", "qwen2", "gemma2", "qwen3", "gemma3_text"), FUSED),
    "granite": {"attention", "linear", "mlp", "norm", "rotate"},
    "gpt_neox": {"attention", "linear", "rotate"},
    "bitnet": {"attention", "linear"},  # on the Transformers backend
}
SETTINGS = {
    "gemma2": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8},
    "helium": {"head_dim": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}
#: On the backend: layers of Llama's shape, and those that differ from it in a single way.
USUAL = ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "smollm3")
UNUSUAL = ("granite", "helium", "olmo", "olmo2", "phi3")
#: A request of each kind that the kernel takes, to share their steps.
MIXED = [
    {"temperature": 0, "logprobs": 2, "repetition_penalty": 1.4, "presence_penalty": 0.5},
    {"temperature": 0.7, "seed": 1, "top_p": 0.8, "top_k": 20, "frequency_penalty": 0.3},
    {"temperature": 1.2, "seed": 2, "min_p": 0.3, "logprobs": 0, "prompt_logprobs": 1},
    {"temperature": 1, "seed": 3, "n": 3, "min_tokens": 4, "stop_token_ids": list(range(3, 99))},
    {"temperature": 1, "seed": 4, "logprobs": None},
]


def counting(work):
    """The result of `work()`, and how often it called each kernel."""
    calls, real = Counter(), dict(library.entry_points())

    def counted(name, *arguments):
        calls[name] += 1
        return real[name](*arguments)

    with mock.patch.dict(library.entry_points(), {name: partial(counted, name) for name in real}):
        return work(), calls


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


def run(model, **arguments):
    return counting(partial(complete, make_llm(model, **arguments)))


def on_backend(model, **arguments):
    with mock.patch.dict(os.environ, VLLM_HIJACK_ROUTE="transformers"):
        return make_llm(model, **arguments)


def backend_after_changes(model, other):
    llm, seen = on_backend(model), []
    complete(llm)
    with model_of(llm).model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1)):
        hooked = complete(llm)
    model_of(llm).load_weights(load_file(f"{other}/model.safetensors"))
    return hooked, len(seen), counting(partial(complete, llm))


def mixed(llm):
    """Each sample's tokens with their ranks, and then all of the log-probabilities."""
    inputs = [{"prompt_token_ids": prompt} for prompt in PROMPTS[1 : 1 + len(MIXED)]]
    results = llm.generate(inputs, [sampling(**own) for own in MIXED], use_tqdm=False)
    outputs = [own for result in results for own in result.outputs]
    tables = [own.logprobs for own in outputs] + [result.prompt_logprobs for result in results]
    entries = [item for own in tables for step in own or () for item in (step or {}).items()]
    ranks = [(token, own.rank) for token, own in entries]
    return [list(own.token_ids) for own in outputs], ranks, [own.logprob for _, own in entries]


def beside_vllms_sampler(model):
    from vllm_hijack.runtime.cpu import sampler

    llm = make_llm(model)
    with mock.patch.object(sampler, "_can_take", return_value=False):
        theirs = counting(partial(mixed, llm))
    return counting(partial(mixed, llm)), theirs


def tokens_of(llm, count=1, **settings):
    inputs = [{"prompt_token_ids": PROMPTS[3]}] * count
    results = llm.generate(inputs, sampling(logprobs=None, **settings), use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def after_changes(model, other):
    """A hook, new tensors and a new module each take effect, in a layer that had been fused."""
    llm, results = make_llm(model), {}
    complete(llm)
    (first, layer), seen, outputs = model_of(llm).model.layers, [], []
    with first.register_forward_hook(lambda *call: outputs.append(call[2][0].clone())):
        complete(llm, max_tokens=1)
        with first.mlp.register_forward_hook(lambda *_: None):  # so that it runs part by part
            complete(llm, max_tokens=1)
    torch.testing.assert_close(*outputs)
    with layer.mlp.down_proj.register_forward_hook(lambda *_: seen.append(1)):
        results["hooked"] = complete(llm), len(seen)
    for own, new in zip(model_of(llm).parameters(), model_of(make_llm(other)).parameters()):
        own.data = new.data
    results["new tensors"] = counting(partial(complete, llm))
    layer.mlp.act_fn = type("Own", (type(layer.mlp.act_fn),), {})()
    results["new module"] = counting(partial(complete, llm))
    copy.deepcopy(layer)
    return results


def samples(model):
    llm = make_llm(model)
    [first], [second] = (tokens_of(llm, max_tokens=n)[0][-1:] for n in (1, 2))
    return {
        "greedy": counting(partial(tokens_of, llm)),
        "drawn": counting(partial(tokens_of, llm, 1000, temperature=0.3, max_tokens=1)),
        "narrowed": tokens_of(llm, 200, temperature=0.5, top_k=6, top_p=0.6, max_tokens=1),
        "seeded": counting(partial(tokens_of, llm, temperature=1, seed=3)),
        "min_tokens": (first, tokens_of(llm, min_tokens=3, stop_token_ids=[first, second])),
    }


def where_torch_has_bfloat16(model):
    from vllm_hijack.ops.cpu import tuning

    with (
        mock.patch.dict(os.environ, VLLM_HIJACK_HAND_OVER="64"),
        mock.patch.object(tuning, "tuned", tuning.tuned.__wrapped__),
    ):
        return run(model, dtype="bfloat16")


def threads(model):
    torch.set_num_threads(3)
    llm = make_llm(model)
    torch.ones(1 << 20).sum()
    before = set(os.listdir("/proc/self/task"))
    result = complete(llm)
    new = set(os.listdir("/proc/self/task")) - before
    torch.set_num_threads(1)
    return result, len(new)


def calls(kernel, kind, models):
    llm = make_llm(models[kind])
    assert counting(partial(tokens_of, llm))[1][kernel], f"no call of the kernel {kernel}"


def calls_once_a_step(models):
    assert counting(partial(tokens_of, make_llm(models["llama"])))[1]["layers"] == 12


def samples_without_tables(models):
    llm = make_llm(models["llama"])
    picks = counting(partial(tokens_of, llm))[1]["pick"]
    sort = mock.Mock(wraps=torch.Tensor.sort)
    with mock.patch.object(torch.Tensor, "sort", lambda *args, **kwargs: sort(*args, **kwargs)):
        tokens_of(llm, temperature=1, seed=3, top_k=6, top_p=0.6)
    assert (picks, sort.call_count) == (12, 0), f"{picks} picks and {sort.call_count} sorts"


def fuses_on_the_backend(models):
    assert counting(partial(tokens_of, on_backend(models["llama"])))[1]["layers"], "no fused layer"


CHECKS = {
    "executor.cpu_backend_layer": fuses_on_the_backend,
    "attention.cpu_backend": partial(calls, "attention", "bitnet"),
    "executor.cpu_gate": partial(calls, "mlp", "granite"),
    "executor.cpu_layer": partial(calls, "layers", "qwen3"),
    "executor.cpu_linear": partial(calls, "linear", "llama"),
    "executor.cpu_mlp": partial(calls, "layers", "llama"),
    "executor.cpu_norm": partial(calls, "norm", "llama"),
    "executor.cpu_rotary": partial(calls, "rotate", "gpt_neox"),
    "executor.cpu_stack": calls_once_a_step,
    "executor.cpu_sampler": samples_without_tables,
}


def run_all(models, other):
    return {
        **{kind: attempt(run, model) for kind, model in models.items() if kind in KERNELS},
        **{
            ("backend", kind): attempt(
                lambda own: counting(partial(complete, on_backend(own))), models[kind]
            )
            for kind in USUAL + UNUSUAL
        },
        "backend changes": attempt(backend_after_changes, models["llama"], other),
        "mixed": attempt(beside_vllms_sampler, models["llama"]),
        "float16": attempt(run, models["llama"], dtype="float16"),
        "bfloat16": attempt(where_torch_has_bfloat16, models["llama"]),
        "lora": attempt(run, models["llama"], enable_lora=True),
        "changes": attempt(after_changes, models["llama"], other),
        "samples": attempt(samples, models["llama"]),
        "threads": attempt(threads, models["llama"]),
        **with_and_without(CHECKS, models),
    }


@pytest.fixture(scope="module")
def models(tiny):
    return {kind: tiny(kind, **SETTINGS.get(kind, {})) for kind in (*KERNELS, *USUAL, *UNUSUAL)}


@pytest.fixture(scope="module")
def results(models, tiny):
    return fresh(run_all, models, tiny("llama", seed=1))


@pytest.mark.parametrize("kind", KERNELS)
def test_a_model_runs_on_the_kernels_of_its_layers(results, models, kind):
    result, counts = outcome(results[kind])
    assert set(counts) == {*KERNELS[kind], "pick"}
    assert_matches(models[kind], result)


def test_float16_is_fused_and_a_layer_with_adapters_is_not(results, models):
    result, counts = outcome(results["float16"])
    assert set(counts) == {*FUSED, "pick"}
    assert_matches(models["llama"], result, greedy=False, tolerance=0.01)
    assert set(outcome(results["lora"])[1]) - {"pick"} == {
        "attention",
        "gate",
        "linear",
        "norm",
        "rotate",
    }


def test_a_long_prefill_is_left_to_a_processor_that_multiplies_bfloat16(results, models):
    result, counts = outcome(results["bfloat16"])
    assert (counts["attention"], counts["layers"], counts["linear"]) == (2, 11, 12)
    assert_matches(models["llama"], result, greedy=False, tolerance=0.1)


def test_a_fused_layer_follows_changes_to_the_model(results, models, tiny):
    changes = outcome(results["changes"])
    assert_matches(models["llama"], changes["hooked"][0])
    assert changes["hooked"][1] == 12
    for change, norms in [("new tensors", 12), ("new module", 3 * 12)]:
        assert_matches(tiny("llama", seed=1), changes[change][0])
        assert changes[change][1]["norm"] == norms


@pytest.mark.parametrize("kind", USUAL + UNUSUAL)
def test_the_backend_fuses_only_layers_of_llamas_shape(results, models, kind):
    result, counts = outcome(results["backend", kind])
    assert (counts["layers"], counts["attention"]) == ((24, 0) if kind in USUAL else (0, 24))
    assert_matches(models[kind], result)


def test_a_fused_layer_of_the_backend_follows_hooks_and_updates(results, models, tiny):
    hooked, seen, (updated, counts) = outcome(results["backend changes"])
    assert_matches(models["llama"], hooked)
    assert_matches(tiny("llama", seed=1), updated)
    assert (seen, counts["layers"]) == (12, 24)


def test_the_kernel_gives_what_vllms_sampler_gives(results):
    (ours, counts), (theirs, without) = outcome(results["mixed"])
    assert (counts["pick"] >= 12, without["pick"]) == (True, 0)
    assert ours[:2] == theirs[:2]
    assert ours[2] == pytest.approx(theirs[2], abs=1e-5)


def test_the_sampler(results, models):
    seen = outcome(results["samples"])
    [greedy], counts = seen["greedy"]
    assert (greedy, counts["pick"]) == (results["llama"][0][3].tokens, 12)
    assert seen["seeded"][1]["pick"] >= 12
    barred, [tokens] = seen["min_tokens"]
    assert barred not in tokens[:3]

    best = (reference.logprobs(models["llama"], PROMPTS[3])[-1] / 0.5).topk(6)
    kept = best.indices[: (best.values.softmax(0).cumsum(0) < 0.6).sum() + 1]
    assert {token for [token] in seen["narrowed"]} == set(kept.tolist())

    drawn, counts = seen["drawn"]
    shares = (reference.logprobs(models["llama"], PROMPTS[3])[-1] / 0.3).softmax(0)
    found = torch.bincount(torch.tensor(drawn)[:, 0], minlength=len(shares)) / len(drawn)
    assert counts["pick"]
    assert (found.cumsum(0) - shares.cumsum(0)).abs().max() < 0.06  # Kolmogorov-Smirnov, at 0.1%


def test_the_kernels_start_no_thread_beside_torchs(results, models):
    result, new_threads = outcome(results["threads"])
    assert new_threads == 0
    assert_matches(models["llama"], result)


#: What goes wrong without each patch.
SYMPTOMS = {
    "attention.cpu_backend": "no call of the kernel attention",
    "executor.cpu_gate": "no call of the kernel mlp",
    "executor.cpu_layer": "no call of the kernel layers",
    "executor.cpu_linear": "no call of the kernel linear",
    "executor.cpu_backend_layer": "no fused layer",
    "executor.cpu_mlp": "no call of the kernel layers",
    "executor.cpu_norm": "no call of the kernel norm",
    "executor.cpu_rotary": "no call of the kernel rotate",
    "executor.cpu_sampler": "0 picks and 12 sorts",
    "executor.cpu_stack": r'\["layers"\] == 12',
}


@pytest.mark.parametrize("patch", CHECKS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], SYMPTOMS[patch])


def test_doctor_names_the_instruction_set_or_says_why_there_is_none():
    assert report("doctor", "--quick")["cpu_kernels"] in library.INSTRUCTION_SETS
    for value, status, words in [(" None", 0, "PyTorch ops run"), ("sse", 1, "auto, avx512")]:
        done = cli("doctor", "--quick", env={library.ISA: value})
        assert (done.returncode, words in done.stdout) == (status, True)
