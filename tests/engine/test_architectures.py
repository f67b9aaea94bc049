"""vLLM's decoder-only architectures give transformers' results, or are refused by name."""

from types import SimpleNamespace

import pytest

from support.architectures import CASES, case, longrope
from support.checkpoints import edit_json, save_tiny
from support.engines import PROMPTS, generate_each, outcome, prompts_of, refusal
from support.process import fresh
from support.reference import TOLERANCE, assert_matches, load, logprobs, worst_error
from vllm_hijack.models.windows import window_of

SPLIT = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16, "max_num_seqs": 8}
SHARED_PREFIX = [PROMPTS[-1][:length] for length in (40, 70, 55)]

#: A case, and the engine's arguments.
MATCHED = {
    **{name: (model, {}) for name, model in CASES.items()},
    "gemma2-chunked": (case("gemma2"), SPLIT),
    "mistral-prefix-cached": (
        case("mistral"),
        {"enable_prefix_caching": True, "max_num_seqs": 1, "prompts": SHARED_PREFIX},
    ),
    "phi3-longrope-chunked-while-short": (
        case("phi3", **longrope()),
        {**SPLIT, "max_model_len": 64, "prompts": PROMPTS[:-1]},
    ),
}

#: A case, the engine's arguments, and what the refusal names.
REFUSED = {
    "activation": (case("mixtral", hidden_act="gelu"), {}, "hidden_act='gelu'"),
    "head size": (case("cohere", head_dim=24), {}, "head_dim=24"),
    "scaling": (
        case("deepseek_v2", rope_scaling={"rope_type": "linear", "factor": 2.0}),
        {},
        "rope_type='linear'",
    ),
    "split prompts": (case("phi3", **longrope()), SPLIT, "max_model_len=64"),
}

#: Repairs that depend on which heads, rows or tokens a rank holds.
SHARDED = ("deepseek_v2-groups", "olmoe-grouped", "persimmon-gelu", "stablelm-parallel")

DYNAMIC = case(
    "llama", max_position_embeddings=32, rope_scaling={"rope_type": "dynamic", "factor": 4.0}
)


@pytest.fixture(scope="module")
def folders(tiny):
    cases = {name: entry[0] for name, entry in {**MATCHED, **REFUSED}.items()}
    return {name: tiny(kind, **settings) for name, (kind, settings) in cases.items()}


@pytest.fixture(scope="module")
def results(tiny, folders, tmp_path_factory):
    runs = {
        name: {"model": folders[name], **entry[1]} for name, entry in {**MATCHED, **REFUSED}.items()
    }
    runs["dynamic"] = {"model": tiny(DYNAMIC[0], **DYNAMIC[1]), "prompts": prompts_of(9, 40, 70)}
    headless = save_tiny(tmp_path_factory.mktemp("headless"), "gpt2")
    runs["headless"] = {"model": edit_json(headless, tie_word_embeddings=False)}
    # Listing the blocks of the default swap space takes longer than running a tiny model.
    return fresh(generate_each, {name: {**run, "swap_space": 0} for name, run in runs.items()})


def reference(name, folder):
    if name != "falcon-alibi":
        return folder
    from transformers import AutoModelForCausalLM

    # transformers' eager Falcon adds the ALiBi bias twice.
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa").eval()


@pytest.mark.parametrize("name", MATCHED)
def test_it_matches_transformers(results, folders, name):
    assert_matches(reference(name, folders[name]), results[name])


def test_dynamic_rope_follows_each_prompts_own_length(results, tiny):
    # transformers remembers the longest sequence so far, so the shortest goes first.
    model = load(tiny(DYNAMIC[0], **DYNAMIC[1]))
    for completion in outcome(results["dynamic"]):
        expected = logprobs(model, completion.prompt)[-1:]
        assert worst_error(expected, completion.logprobs[:1]) < TOLERANCE


@pytest.mark.parametrize("name", REFUSED)
def test_a_setting_that_would_be_ignored_is_refused(results, name):
    assert REFUSED[name][2] in refusal(results[name])


def test_an_untied_head_that_the_checkpoint_lacks_is_refused(results):
    assert "lm_head.weight" in refusal(results["headless"])


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "gemma2"}, [8, None, 8]),
        ({"model_type": "mistral"}, [8, 8, 8]),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, [None, 8, 8]),
        ({"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 1}, [None] * 3),
    ],
)
def test_windows_of_a_config_from_before_layer_types(settings, windows):
    config = SimpleNamespace(sliding_window=8, **settings)
    assert [window_of(config, layer) for layer in range(3)] == windows


@pytest.fixture(scope="module")
def sharded(folders):
    arguments = {"tensor_parallel_size": 2, "swap_space": 0}
    return fresh(generate_each, {name: {"model": folders[name], **arguments} for name in SHARDED})


@pytest.mark.parametrize("name", SHARDED)
def test_repairs_hold_across_ranks(sharded, folders, name):
    assert_matches(folders[name], sharded[name])
