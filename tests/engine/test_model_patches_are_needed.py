"""Each patch for stock models has a check that fails when the patch is skipped."""

import os
from unittest import mock

import pytest

from support import vision
from support.architectures import CASES, case
from support.engines import PROMPTS, attempt, complete, make_llm, refusal, sampling
from support.process import fresh
from support.reference import TOLERANCE, logprobs, worst_error
from support.skipping import assert_needed

PROMPT = PROMPTS[-1]
MODELS = {
    **{name: CASES[name] for name in ("cohere", "gemma2", "mistral", "mixtral", "olmoe-grouped")},
    "gelu experts": case("mixtral", hidden_act="gelu"),
}


def matches(name, **arguments):
    def check(models):
        folder, expected = models[name]
        (completion,) = complete(
            make_llm(folder, swap_space=0, **arguments), [PROMPT], max_tokens=1
        )
        assert worst_error(expected, completion.logprobs) < TOLERANCE

    return check


def refuses(models):
    refusal(attempt(make_llm, models["gelu experts"][0]))


def needs_no_compiler(models):
    with mock.patch("torch._dynamo.convert_frame._compile", side_effect=OSError("no compiler")):
        matches("cohere")(models)


def sees(models):
    prompt = {"prompt_token_ids": [vision.IMAGE], "multi_modal_data": {"image": vision.picture(0)}}
    make_llm(models["llava"], swap_space=0).generate(prompt, sampling(max_tokens=1), use_tqdm=False)


def imports_qwen2_vl(models):
    import sys

    from vllm.model_executor.models import ModelRegistry

    sys.modules.pop("vllm.model_executor.models.qwen2_vl", None)
    ModelRegistry._get_model.cache_clear()
    ModelRegistry.resolve_model_cls(["Qwen2VLForConditionalGeneration"])


CHECKS = {
    "attention.gemma2_context": matches("gemma2", max_model_len=128),
    "attention.layer_windows": matches("mistral"),
    "attention.no_model_window": matches("mistral", enable_prefix_caching=True),
    "attention.vision": sees,
    "config.normalise": matches("mistral"),
    "executor.expert_routing": matches("mixtral"),
    "executor.experts": matches("mixtral"),
    "registry.cohere_norm": needs_no_compiler,
    "registry.limits": refuses,
    "registry.old_names": imports_qwen2_vl,
    "registry.repairs": matches("olmoe-grouped"),
}


def check_all(models):
    """As `with_and_without`, with half its switches of the layer, which take most of the time."""
    import vllm_hijack

    results = {patch: [attempt(check, models)] for patch, check in CHECKS.items()}
    for patch, check in CHECKS.items():
        vllm_hijack.undo()
        os.environ["VLLM_HIJACK_SKIP"] = patch
        vllm_hijack.apply()
        results[patch].append(attempt(check, models))
    return results


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    folders = {name: tiny(kind, **settings) for name, (kind, settings) in MODELS.items()}
    models = {name: (folder, logprobs(folder, PROMPT)[-1:]) for name, folder in folders.items()}
    return fresh(
        check_all, {**models, "llava": vision.save_llava(tmp_path_factory.mktemp("llava"))}
    )


@pytest.mark.parametrize("patch", CHECKS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch])
