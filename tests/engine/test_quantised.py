"""Quantised checkpoints stay quantised, and match transformers on their dequantised weights."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Qwen2TokenizerFast

from support import gguf_files, quantisers
from support.adapters import save_adapter
from support.architectures import ARCHITECTURES
from support.checkpoints import edit_json
from support.engines import GPT2, PROMPTS, SMOLLM, attempt, complete, make_llm, outcome, refusal
from support.native import variant
from support.process import fresh
from support.quantisers import FORMATS
from support.reference import assert_matches
from support.skipping import assert_needed, with_and_without
from vllm_hijack.checkpoint.quantised.scheme import AT_LOAD

HARDEST, ON_BACKEND = "w4a16-asymmetric-act-order", {"route": "transformers"}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    **ARCHITECTURES,
    **{"qwen3": {}, "qwen3_moe": _MOE, "smollm3": {}, "bitnet": {}},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}
#: Their classes keep experts in tensors of their own, or GPT-2's store each matrix transposed.
DEQUANTISED = ("dbrx", "gpt2")
#: A model type, a format, and the engine's arguments.
STORED = {
    **{form: ("llama", form, {}) for form in FORMATS},
    **{kind: (kind, HARDEST, {}) for kind in MODELS if kind not in ("llama", "gpt_oss")},
    "gpt_oss": ("gpt_oss", "gpt-oss", {}),
    "mixtral, gptq": ("mixtral", "gptq-4", {"quantization": "GPTQ_Marlin"}),
    "qwen3_moe, fp8": ("qwen3_moe", "fp8-block", {}),
    "llama on the backend": ("llama", "awq", ON_BACKEND),
    "qwen3_moe on the backend": ("qwen3_moe", "gptq-4-act-order", ON_BACKEND),
}
SPLIT = {
    "llama, split": ("llama", "gptq-4-act-order", {"tensor_parallel_size": 2}),
    "qwen3_moe, split": ("qwen3_moe", "fp8-block", {"tensor_parallel_size": 2}),
}
LAYER = "model.layers.1.self_attn.k_proj"


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


def start(model, route="", **arguments):
    from vllm_hijack.core.settings import ROUTE, exported

    with exported({ROUTE: route}):
        return make_llm(model, **{"skip_tokenizer_init": True, "max_model_len": 128, **arguments})


def run(model, **arguments):
    """The completions, and the share of the layers' matrices that are held quantised."""
    from vllm_hijack.runtime.quantised import matrices_of

    llm = start(model, **arguments)
    own = [
        p
        for name, p in model_of(llm).named_parameters()
        if p.dim() > 1 and any(map(str.isdigit, name))
    ]
    return complete(llm), sum(p.numel() for p in own if matrices_of(p)) / sum(map(torch.numel, own))


def rounded_at_load(model, method):
    """The completions, and the weights that the engine holds."""
    from vllm_hijack.runtime.quantised import matrices_of

    llm = start(model, quantization=method, **ON_BACKEND)
    held = {name: matrices_of(own) for name, own in model_of(llm).named_parameters()}
    weights = {name: torch.cat(list(own[0].bands())) for name, own in held.items() if own}
    return complete(llm), complete(start(model, quantization=method)), weights


def with_an_adapter(model, adapter):
    from vllm.lora.request import LoRARequest

    return complete(start(model, enable_lora=True), lora_request=LoRARequest("a", 1, adapter))


def embedded(model, **arguments):
    [result] = start(model, task="embed", **arguments).embed({"prompt_token_ids": PROMPTS[3]})
    return torch.tensor(result.outputs.embedding)


def update(model, **arguments):
    llm = start(model, **arguments)
    refused = attempt(model_of(llm).load_weights, {f"{LAYER}.weight": torch.zeros(32, 64)})
    return refused, complete(llm)


def call(function, *args, **kwargs):
    """By name, since the child imports this module under another."""
    return function.__name__, args, kwargs


def run_all(calls, needed):
    results = {name: attempt(globals()[f], *a, **k) for name, (f, a, k) in calls.items()}
    return {
        **results,
        **with_and_without({patch: partial(run, own) for patch, own in needed.items()}),
    }


def changed(name, change):
    return lambda tensors: {**tensors, name: change(tensors.get(name))}


def without(part):
    return lambda tensors: {name: own for name, own in tensors.items() if part not in name}


def in_two_files(folder):
    """Each layer's scales are in another file than its weights."""
    tensors, files = load_file(Path(folder, "model.safetensors")), {}
    Path(folder, "model.safetensors").unlink()
    for file, scales in {"a.safetensors": False, "b.safetensors": True}.items():
        own = {name: x for name, x in tensors.items() if ("scales" in name) == scales}
        save_file(own, Path(folder, file))
        files.update(dict.fromkeys(own, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


_GPTQ = FORMATS["gptq-4"].config
_SPARSE = {**FORMATS["w8a8"].config, "sparsity_config": {"format": "sparse-24-bitmask"}}
#: A format, a change to its tensors, its quantization_config, arguments, and the refusal's words.
REFUSED = {
    "method": ("gptq-4", None, {"quant_method": "aqlm"}, {}, "quant_method='aqlm'"),
    "bits": ("gptq-4", None, {**_GPTQ, "bits": 3}, {}, "bits=3"),
    "marlin": ("gptq-4", None, {**_GPTQ, "checkpoint_format": "marlin"}, {}, "format='marlin'"),
    "gemv": ("awq", None, {**FORMATS["awq"].config, "version": "GEMV"}, {}, "version='GEMV'"),
    "sparse": ("w8a8", None, _SPARSE, {}, "sparse-24-bitmask"),
    "malformed": ("gptq-4", None, {**_GPTQ, "group_size": [1]}, {}, "not as gptq writes it"),
    "another method": ("gptq-4", None, None, {"quantization": "awq"}, "quantised as gptq"),
    "not at load": ("gptq-4", None, ..., {"quantization": "awq"}, "can't be done as it loads"),
    "dummy": ("gptq-4", None, None, {"load_format": "dummy"}, "load_format=dummy"),
    "no zeros": ("gptq-4", without(f"{LAYER}.qzeros"), None, {}, f"lacks {LAYER}.qzeros"),
    "no order": ("gptq-4-act-order", without(f"{LAYER}.g_idx"), None, {}, f"lacks {LAYER}.g_idx"),
    "no layer": ("gptq-4", without(LAYER), None, {}, f"lacks {LAYER}.weight"),
    "no scale": ("fp8-tensor", without(f"{LAYER}.weight_scale"), None, {}, f"{LAYER}.weight_scale"),
    "groups": ("gptq-4", changed(f"{LAYER}.g_idx", lambda x: x + 1), None, {}, "has a g_idx"),
    "shapes": ("awq", changed(f"{LAYER}.scales", lambda x: x[:1]), None, {}, f"shapes in {LAYER}"),
    "rows": ("w8a8", changed(f"{LAYER}.weight", lambda x: x.repeat(1, 2)), None, {}, "[32, 128]"),
    "e5m2": (
        "fp8-tensor",
        changed(f"{LAYER}.weight", lambda x: x.view(torch.float8_e5m2)),
        None,
        {},
        "e5m2",
    ),
    "activation": (
        "awq",
        changed("model.act.scales", lambda _: torch.ones(9)),
        None,
        {},
        "an activation",
    ),
}
#: For `gguf_files.save`, and the refusal's words.
REFUSED_GGUF = {
    "type": ({"types": ["IQ2_XXS"]}, "tensors in IQ2_XXS"),
    "setting": ({"edit": lambda w: w.add_float32("qwen2.logit_scale", 2)}, "logit_scale=2"),
    "part": ({"edit": lambda w: w.add_uint16("split.count", 2)}, "--merge"),
    "tensor": ({"edit": lambda w: w.add_tensor("odd.weight", torch.ones(4).numpy())}, "odd.weight"),
    "cut short": ({}, "cut short or damaged"),
}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """By case, the quantised checkpoint and the plain one."""
    new, made = partial(tmp_path_factory.mktemp, "quantised"), {}
    for name, (kind, form, _) in {**STORED, **SPLIT}.items():
        made[name] = quantisers.save(new(), tiny(kind, **MODELS[kind]), form)
    for kind, settings in gguf_files.MODELS.items():
        types = gguf_files.TYPES if kind == "llama" else ("Q4_K", "Q6_K", "Q4_K", "Q5_0")
        made[f"{kind}.gguf"] = gguf_files.save(new(), tiny(kind, **settings), types)
    made["head, and not a layer"] = quantisers.save(
        new(), tiny("llama"), "gptq-4", f"embed|{LAYER}"
    )
    stored, meant = made["gptq-4"]
    made["two files"] = in_two_files(variant(new() / "own", stored)), meant
    older = edit_json(variant(new() / "own", stored), quantization_config=...)
    Path(older, "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    return {**made, "older": (older, meant)}


@pytest.fixture(scope="module")
def adapter(made, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), made["awq"][1])


@pytest.fixture(scope="module")
def results(tiny, made, adapter, tmp_path_factory):
    new = partial(tmp_path_factory.mktemp, "refused")
    arguments = {name: case[2] for name, case in STORED.items()} | {
        "older": {"quantization": "gptq"}
    }
    calls = {
        name: call(run, stored, **arguments.get(name, {}))
        for name, (stored, _) in made.items()
        if name not in SPLIT
    }
    for name, (form, change, config, given, _) in REFUSED.items():
        keys = {"quantization_config": config} if config else {}
        calls[name] = call(run, variant(new() / "own", made[form][0], change, **keys), **given)
    for name, (options, _) in REFUSED_GGUF.items():
        path = Path(
            gguf_files.save(new(), tiny("qwen2", **gguf_files.MODELS["qwen2"]), **options)[0]
        )
        path.write_bytes(path.read_bytes()[: None if options else -999])
        calls[name] = call(run, str(path))
    for method in AT_LOAD:
        calls["at load", method] = call(rounded_at_load, tiny("llama"), method)
    for dtype in ("bfloat16", "float16"):
        calls[dtype] = call(run, made["gptq-4-act-order"][0], dtype=dtype)
    for method in (None, "int8"):
        calls["embedded", method] = call(embedded, tiny("qwen3"), quantization=method)
    calls["adapter"] = call(with_an_adapter, made["awq"][0], adapter[0])
    for route in ("", "transformers"):
        calls["update", route] = call(update, made["awq"][0], route=route)
    needed = {"quantisation.weights": made["awq"][0], "quantisation.gguf": made["qwen2.gguf"][0]}
    return fresh(run_all, calls, needed)


@pytest.mark.parametrize("name", [*STORED, "two files", "older"])
def test_it_matches_and_stays_quantised(made, results, name):
    completions, share = outcome(results[name])
    assert_matches(made[name][1], completions)
    assert share > 0.8 or name in DEQUANTISED


def test_the_checkpoint_decides_which_layers_are_quantised(made, results):
    completions, share = outcome(results["head, and not a layer"])
    assert_matches(made["head, and not a layer"][1], completions)
    assert 0.8 < share < 0.9


def test_transformers_reads_the_same_mxfp4(made, results):
    """It loads such a checkpoint in bfloat16."""
    assert_matches(made["gpt_oss"][0], outcome(results["gpt_oss"])[0], False, 0.05)


@pytest.mark.parametrize("kind", gguf_files.MODELS)
def test_a_gguf_file(made, results, kind):
    completions, share = outcome(results[f"{kind}.gguf"])
    assert_matches(made[f"{kind}.gguf"][1], completions)
    assert share > (0.6 if kind == "llama" else 0.99)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.06)])
def test_in_16_bits(made, results, dtype, tolerance):
    assert_matches(made["gptq-4-act-order"][1], outcome(results[dtype])[0], False, tolerance)


@pytest.mark.parametrize("method", AT_LOAD)
def test_quantising_at_load(tiny, results, tmp_path, method):
    on_backend, on_class, held = outcome(results["at load", method])
    whole, most = load_file(Path(tiny("llama"), "model.safetensors")), {"int8": 0.01, "fp8_": 0.04}
    assert set(held) == {name for name in whole if "_proj" in name}
    for name, weight in held.items():
        assert 0 < (weight - whole[name]).norm() / weight.norm() < most.get(f"{method}_"[:4], 0.13)
    meant = variant(tmp_path / "meant", tiny("llama"), lambda old: {**old, **held})
    assert_matches(meant, on_backend)
    assert_matches(meant, on_class)


def test_an_embedding_model_is_quantised_too(results):
    plain, rounded = (outcome(results["embedded", method]) for method in (None, "int8"))
    assert 1e-4 < (plain - rounded).norm() < 0.03


def test_an_adapter_applies(results, adapter):
    assert_matches(adapter[1], results["adapter"])


@pytest.mark.parametrize("route", ["", "transformers"])
def test_an_update_is_refused_and_changes_nothing(made, results, route):
    refused, after = outcome(results["update", route])
    assert "quantise" in refusal(refused)
    assert_matches(made["awq"][1], after)


@pytest.mark.parametrize("name", [*REFUSED, *REFUSED_GGUF])
def test_it_is_refused_by_name(results, name):
    assert {**REFUSED, **REFUSED_GGUF}[name][-1] in refusal(results[name])


@pytest.mark.parametrize(
    ("patch", "symptom"),
    [
        ("quantisation.weights", "not supported for quantization"),
        ("quantisation.gguf", "qweight_type"),
    ],
)
def test_the_patch_is_needed(results, patch, symptom):
    assert_needed(results[patch], symptom)


TEXT = "<|im_start|>I'LL pay 1234567 for  caf\u00e9 \u65e5\u672c!\n\n\tx<|im_end|><|endoftext|>"
CHAT = [{"role": "user", "content": "Hello"}]


def read_with(tokenizer):
    ids = tokenizer(TEXT).input_ids
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False)
    return ids, tokenizer.decode(ids, skip_special_tokens=True), tokenizer.eos_token_id, chat


def tokenizers_in(files):
    from vllm.transformers_utils.tokenizer import get_tokenizer

    return {
        way: attempt(lambda path: read_with(get_tokenizer(path)), own) for way, own in files.items()
    }


def test_the_tokenizer_in_a_gguf_file_is_the_models_or_is_refused(tiny, tmp_path):
    source, smollm = (
        tiny("qwen2", **gguf_files.MODELS["qwen2"]),
        AutoTokenizer.from_pretrained(SMOLLM),
    )
    qwen = Qwen2TokenizerFast(*smollm.save_vocabulary(str(tmp_path)), bos_token="<|im_start|>")
    own = {"qwen2": qwen, "smollm": smollm, "gpt-2": AutoTokenizer.from_pretrained(GPT2)}
    edits = {
        way: partial(gguf_files.add_tokenizer, own.get(way, smollm), way)
        for way in (*own, "llama-bpe", "odd")
    }
    found = fresh(
        tokenizers_in,
        {way: gguf_files.save(tmp_path / way, source, edit=edit)[0] for way, edit in edits.items()},
    )
    for way, tokenizer in own.items():
        assert outcome(found[way]) == read_with(tokenizer)
    assert outcome(found["llama-bpe"])[0][:2] == [smollm.bos_token_id] * 2
    assert "pre='odd') can't be rebuilt exactly. Set tokenizer" in refusal(found["odd"])


def run_each(cases):
    return {name: attempt(run, model, **arguments) for name, (model, arguments) in cases.items()}


@pytest.mark.slow
def test_split_between_ranks(made):
    cases = {name: (made[name][0], case[2]) for name, case in SPLIT.items()}
    cases["qwen2.gguf"] = made["qwen2.gguf"][0], {"tensor_parallel_size": 2}
    for name, result in fresh(run_each, cases).items():
        assert_matches(made[name][1], outcome(result)[0])
        assert result[1] > 0.9


def test_on_pytorch_ops(made):
    names = "gptq-4-act-order", "nvfp4", "fp8-block", "mixtral.gguf", "llama.gguf", "gpt_oss"
    cases = {name: (made[name][0], {}) for name in names}
    for name, result in fresh(run_each, cases, env={"VLLM_HIJACK_ISA": "none"}).items():
        assert_matches(made[name][1], outcome(result)[0])
