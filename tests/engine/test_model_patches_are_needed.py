"""Each patch for stock models has a check that fails when the patch is skipped."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest import mock

import pytest

from support import vision
from support.architectures import CASES, case
from support.arriving_images import answers, sound, start
from support.engines import PROMPTS, attempt, complete, make_llm, refusal, sampling
from support.process import fresh
from support.reference import TOLERANCE, logprobs, worst_error
from support.releases import since
from support.skipping import NOT_REFUSED, WRONG_RESULT, assert_needed, until, with_and_without

PROMPT = PROMPTS[-1]
MODELS = {
    **{name: CASES[name] for name in ("cohere", "gemma2", "mistral", "mixtral", "olmoe-grouped")},
    "mixed windows": case(
        "mistral", head_dim=16, layer_types=["full_attention", "sliding_attention"]
    ),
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
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=OSError("no compiler")):
        matches("cohere")(models)


def sees(models):
    prompt = {"prompt_token_ids": [vision.IMAGE], "multi_modal_data": {"image": vision.picture(0)}}
    make_llm(models["llava"], swap_space=0).generate(prompt, sampling(max_tokens=1), use_tqdm=False)


def imports_qwen2_vl(models):
    import sys

    from vllm.model_executor import models as package

    sys.modules.pop("vllm.model_executor.models.qwen2_vl", None)
    registry = package.ModelRegistry
    (package.registry._try_load_model_cls if since("0.6.3") else registry._get_model).cache_clear()
    registry.resolve_model_cls(["Qwen2VLForConditionalGeneration"])


def mixes_experts(models):
    """As the classes that hold their experts themselves, such as DeepSeek's, do."""
    import torch

    from vllm.model_executor.layers.fused_moe import fused_moe

    weights = torch.ones(2, 8, 4), torch.ones(2, 4, 4)
    assert fused_moe(torch.ones(3, 4), *weights, torch.ones(3, 2), 1, renormalize=True).all()


def inspects_here(models):
    from vllm.model_executor import models as package

    if since("0.6.3"):
        package.registry._try_inspect_model_cls.cache_clear()
    with mock.patch("subprocess.run", side_effect=OSError("another process")):
        assert not package.ModelRegistry.is_multimodal_model("LlamaForCausalLM")
    if since("0.6.3"):
        package.registry._try_inspect_model_cls.cache_clear()


def through_a_mirror(models):
    from vllm.transformers_utils.config import file_or_path_exists

    if since("0.7.3"):  # it asks for no single file
        return

    class NotFound(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFound) as mirror:
        Thread(target=mirror.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/modules.json"
        with mock.patch("huggingface_hub.hf_api.hf_hub_url", return_value=url):
            token = [False] * (not since("0.6.5"))
            assert not (since("0.6.4") and file_or_path_exists("a/b", "modules.json", None, *token))


CHECKS = {
    "attention.gemma2_context": matches("gemma2", max_model_len=128),
    "attention.layer_windows": matches("mixed windows"),
    "attention.no_model_window": matches("mistral", enable_prefix_caching=True),
    "attention.vision": sees,
    "config.normalise": matches("mistral"),
    "config.optional_files": through_a_mirror,
    "executor.expert_routing": matches("mixtral"),
    "executor.expert_layer": matches("mixtral"),
    "executor.experts": mixes_experts,
    "registry.cohere_norm": needs_no_compiler,
    "registry.fast_images": lambda models: answers(start(models["qwen2_vl"]), sound()[:1]),
    "registry.inspect_here": inspects_here,
    "registry.limits": refuses,
    "registry.old_names": imports_qwen2_vl,
    "registry.repairs": matches("olmoe-grouped"),
}


def check_all(models):
    return with_and_without(CHECKS, models)


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    folders = {name: tiny(kind, **settings) for name, (kind, settings) in MODELS.items()}
    models = {name: (folder, logprobs(folder, PROMPT)[-1:]) for name, folder in folders.items()}
    models["llava"] = vision.save_llava(tmp_path_factory.mktemp("llava"))
    models["qwen2_vl"] = vision.save_qwen2_vl(tmp_path_factory.mktemp("qwen2_vl"))
    return fresh(check_all, models)


#: What goes wrong without each patch.
SYMPTOMS = {
    "attention.gemma2_context": until(
        "0.6.5", "greater than the derived max_model_len .sliding_window=8"
    ),
    "attention.layer_windows": WRONG_RESULT,
    "attention.no_model_window": "Prefix caching is not supported with sliding window",
    "attention.vision": until("0.6.5", "No operator found for `memory_efficient_attention"),
    "config.normalise": r" \* self.head_dim.?\nTypeError",
    "config.optional_files": "404",
    "executor.expert_routing": "topk_softmax",
    "executor.expert_layer": "fused_experts",
    "executor.experts": "NotImplementedError|_moe_C|moe_align",
    "registry.cohere_norm": "no compiler",
    "registry.fast_images": "image_processor, Qwen2VLImageProcessor|processor can't take",
    "registry.inspect_here": "another process|are not supported|failed to be inspected",
    "registry.limits": NOT_REFUSED,
    "registry.old_names": until(
        "0.6.5",
        "cannot import name 'make_batched_images'"
        "|Qwen2VLForConditionalGeneration.* (are not supported|failed to be inspected)",
    ),
    "registry.repairs": "k_norm.weight has the shape",
}


@pytest.mark.parametrize("patch", CHECKS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], SYMPTOMS[patch])
