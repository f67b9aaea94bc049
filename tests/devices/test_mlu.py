"""The MLU370 profile, simulated: real vLLM over stand-ins for torch_mlu and torch_mlu_ops."""

import pytest

from support import quantisers
from support.engines import PROMPTS, attempt, complete, make_llm, outcome, refusal
from support.process import TESTS, fresh
from support.reference import assert_matches
from support.skipping import skip_patches

FEATURES = {
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
}
CASES = {
    "llama": ("llama", {}, {}),
    "qwen2": ("qwen2", {}, FEATURES),
    "part of each head": ("stablelm", {"partial_rotary_factor": 0.5}, {}),
}


def on_card(model, **arguments):
    import torch_mlu_ops

    torch_mlu_ops.calls.clear()
    llm = make_llm(model, **arguments)
    worker = llm.llm_engine.model_executor.driver_worker
    tensors = [*worker.model_runner.model.parameters(), *worker.gpu_cache[0]]
    return complete(llm), {t.device.type for t in tensors}, set(torch_mlu_ops.calls)


def interleaved():
    import torch

    from vllm_hijack.ops import mlu, rotary

    angles = torch.arange(9)[:, None] * torch.rand(4)
    arguments = (
        torch.randn(3, 2, 12),
        torch.tensor([8, 0, 3]),
        torch.cat((angles.cos(), angles.sin()), 1),
    )
    moved = [tensor.to("mlu") for tensor in arguments]
    rotary.rotate_(*arguments, False)
    mlu.rotate_(*moved, False)
    torch.testing.assert_close(moved[0].cpu(), arguments[0])


def everything(cases):
    import torch_mlu  # noqa: F401

    results = {name: attempt(on_card, model, **more) for name, (model, more) in cases.items()}
    llama = cases["llama"][0]
    results["interleaved"] = attempt(interleaved)
    results["float16"] = attempt(on_card, llama, dtype="auto")
    results["bfloat16"] = attempt(on_card, llama, dtype="bfloat16")
    results["two cards"] = attempt(on_card, llama, tensor_parallel_size=2)
    skip_patches("attention.packed_qkv")
    results["skipped"] = attempt(on_card, llama)
    return results


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    return quantisers.save(tmp_path_factory.mktemp("gptq"), tiny("llama"), "gptq-4-act-order")


@pytest.fixture(scope="module")
def cases(tiny, quantised):
    own = {name: (tiny(kind, **config), more) for name, (kind, config, more) in CASES.items()}
    return {**own, "gptq": (quantised[0], {})}


@pytest.fixture(scope="module")
def results(cases):
    return fresh(
        everything, cases, env={"VLLM_HIJACK_PROFILE": "mlu370"}, path=[TESTS / "support/sdks/mlu"]
    )


@pytest.mark.parametrize("name", CASES)
def test_query_and_key_go_through_the_vendors_kernel_together(results, cases, name):
    completions, devices, heads = outcome(results[name])
    assert_matches(cases[name][0], completions)
    assert (devices, heads) == ({"mlu"}, {4 + 2})


def test_quantised_weights_run_on_pytorch_ops(results, quantised):
    completions, devices, _ = outcome(results["gptq"])
    assert_matches(quantised[1], completions)
    assert devices == {"mlu"}


def test_the_interleaved_style(results):
    outcome(results["interleaved"])


def test_float16_is_the_default_and_bfloat16_is_refused(results, cases):
    completions = outcome(results["float16"])[0]
    assert len(completions) == len(PROMPTS)
    assert_matches(cases["llama"][0], completions, greedy=False, tolerance=3e-2)
    assert "dtype=bfloat16 is not among its dtypes" in refusal(results["bfloat16"])


def test_more_ranks_than_cards_are_refused(results):
    assert "2" in refusal(results["two cards"])


def test_without_the_patch_the_kernel_is_not_called(results):
    assert outcome(results["skipped"])[2] == set()
