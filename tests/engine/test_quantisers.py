"""Checkpoints that each format's own tool wrote. `scripts/test-quantisers` installs those tools."""

import os
import sys

import pytest
import torch

from support import gguf_files, installs, own_tools
from support.engines import PROMPTS, generate_each
from support.process import TESTS, fresh
from support.reference import TOLERANCE, assert_matches, logprobs

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_QUANTISERS"), reason="scripts/test-quantisers runs these"
)
_SCHEMES = "W4A16 W4A16_ASYM W8A16 W8A8 W4A8 FP8 FP8_DYNAMIC FP8_BLOCK MXFP4A16 NVFP4A16"
CASES = {
    "llmcompressor==0.15.0": {
        **{scheme: ("with_llm_compressor", scheme) for scheme in _SCHEMES.split()},
        "W4A16 by GPTQ": ("with_llm_compressor", "W4A16", {"actorder": "weight"}),
    },
    "gptqmodel==7.7.0": {
        "gptq-4": ("with_gptqmodel", {"bits": 4, "group_size": 32, "desc_act": False}),
        "gptq-4-act-order": ("with_gptqmodel", {"group_size": 32, "desc_act": True, "sym": False}),
        "gptq-8": ("with_gptqmodel", {"bits": 8, "group_size": 64, "sym": False}),
    },
}
#: llama.cpp's names for a whole file's mix of types.
MIXES = ("Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "Q8_0")
MIXES += ("IQ4_NL", "IQ4_XS")
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def with_llama_cpp(source, files, root):
    """Its log-probabilities for each of the files, and the first of them in each mix."""
    import llama_cpp as llama

    tables, mixed = {}, {}
    for kind, path in files.items():
        model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
        context = llama.llama_init_from_model(model, llama.llama_context_default_params())
        tokens = (llama.llama_token * len(PROMPTS[-1]))(*PROMPTS[-1])
        assert not llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens)))
        tables[kind] = torch.tensor(llama.llama_get_logits_ith(context, -1)[:256]).log_softmax(0)
    for mix in MIXES:
        settings, path = llama.llama_model_quantize_default_params(), root / f"{mix}.gguf"
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{mix}")
        assert not llama.llama_model_quantize(files["qwen2"].encode(), bytes(path), settings)
        mixed[mix] = str(path), gguf_files.dequantised(root / mix, source, path)
    return tables, mixed


@pytest.fixture(scope="module")
def by_llama_cpp(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    sources = {kind: tiny(kind, **settings) for kind, settings in gguf_files.MODELS.items()}
    files = {kind: gguf_files.save(root / kind, own, ["F32"])[0] for kind, own in sources.items()}
    site = installs.beside("llama-cpp", "--no-deps", "llama-cpp-python==0.3.38", "diskcache")
    return sources, *fresh(with_llama_cpp, sources["qwen2"], files, root, path=[site])


@pytest.fixture(scope="module")
def made(tiny, by_llama_cpp, tmp_path_factory):
    write = own_tools.write_all, tiny("llama", hidden_size=128, intermediate_size=256)
    root, made = tmp_path_factory.mktemp("tools"), dict(by_llama_cpp[2])
    for package, cases in CASES.items():
        python = installs.python_with(package.partition("=")[0], package)
        made.update(fresh(*write, root, cases, python=python, env=_QUIET))
    # AutoAWQ is no longer kept up, and needs a transformers of its day.
    site = installs.beside("autoawq", "--no-deps", "autoawq==0.2.9", "zstandard")
    path = os.pathsep.join(map(str, (site, installs.other_transformers("4.51"), TESTS)))
    cases, variables = {"awq": ("with_autoawq",)}, {**_QUIET, "PYTHONPATH": path}
    return {**made, **fresh(*write, root, cases, python=sys.executable, env=variables)}


@pytest.fixture(scope="module")
def results(made):
    cases = {name: {"model": own, "skip_tokenizer_init": True} for name, (own, _) in made.items()}
    return fresh(generate_each, cases)


@pytest.mark.parametrize("name", [*(name for own in CASES.values() for name in own), "awq", *MIXES])
def test_it_matches_the_weights_that_its_tool_reads_back(made, results, name):
    rounds = name == "NVFP4A16"  # the tool gives these back in bfloat16
    assert_matches(made[name][1], results[name], not rounds, 0.05 if rounds else TOLERANCE)


@pytest.mark.parametrize("kind", gguf_files.MODELS)
def test_llama_cpp_reads_the_tests_files_as_they_are_meant(by_llama_cpp, kind):
    """Its cache is in float16."""
    sources, tables, _ = by_llama_cpp
    assert (tables[kind] - logprobs(sources[kind], PROMPTS[-1])[-1]).abs().max() < 0.03
