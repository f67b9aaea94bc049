"""The rest of vLLM's registry: it runs, or needs a kernel and is refused by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

from support import vision
from support.architectures import ARCHITECTURES
from support.checkpoints import save_random
from support.engines import (
    PROMPTS,
    Failure,
    attempt,
    completions,
    generate,
    make_llm,
    outcome,
    refusal,
    sampling,
)
from support.process import ROOT, fresh
from support.reference import TOLERANCE, assert_matches, worst_error
from support.releases import only_before, only_since, since

_SHAPE = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}

#: These keep their config class in the checkpoint. Llama's holds any key, and stands in for it.
DUMMIES = {
    "BaichuanForCausalLM": {},
    "ChatGLMModel": {
        "model_type": "chatglm",
        "num_layers": 2,
        "padded_vocab_size": 256,
        "ffn_hidden_size": 96,
        "kv_channels": 16,
        "original_rope": True,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
    },
    "DeepseekForCausalLM": {
        **_EXPERTS,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
    },
    "ExaoneForCausalLM": {"model_type": "exaone", "num_layers": 2},
    "InternLM2ForCausalLM": {"num_key_value_heads": 2},
    "JAISLMHeadModel": {
        "model_type": "jais",
        "position_embedding_type": "alibi",
        "activation_function": "swiglu",
    },
    "MiniCPMForCausalLM": {
        **_EXPERTS,
        "num_experts": 4,
        "scale_emb": 2,
        "scale_depth": 1.4,
        "dim_model_base": 32,
    },
    "OrionForCausalLM": {},
    "SolarForCausalLM": {"model_type": "solar", "sliding_window": 8},
    "XverseForCausalLM": {},
}

#: A config, and the capability that its refusal names.
KERNELS = {
    "JambaForCausalLM": ({"model_type": "jamba"}, "state_space"),
    "Phi3SmallForCausalLM": ({"blocksparse_block_size": 64}, "block_sparse"),
    "LlamaForCausalLM": (
        {"quantization_config": {"quant_method": "aqlm"}},
        "quant_method='aqlm'",
    ),
}

SEEING = {
    "llava": (vision.save_llava, [5, 6, vision.IMAGE, 7, 8]),
    "qwen2_vl": (vision.save_qwen2_vl, [5, vision.START, vision.IMAGE, vision.END, 7, 8]),
}


#: On the Transformers backend on 0.6.2. Later releases have classes of their own for them.
LATER = {
    "granitemoe": ("granitemoe", {"num_local_experts": 4, "logits_scaling": 2.0}),
    "granitemoe scaled": (
        "granitemoe",
        {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mamba": ("mamba", {}),
}


def config_only(folder, architecture, settings):
    config = {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 96, **_SHAPE}
    config.update(architectures=[architecture], **settings)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def see(model, prompt):
    inputs = [
        {"prompt_token_ids": prompt, "multi_modal_data": {"image": vision.picture(seed)}}
        for seed in range(2)
    ]
    return completions(make_llm(model).generate(inputs, sampling(), use_tqdm=False))


def embed(model):
    inputs = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    return [result.outputs.embedding for result in make_llm(model).encode(inputs, use_tqdm=False)]


def translate(model):
    inputs = [
        {
            "encoder_prompt": {"prompt_token_ids": prompt},
            "decoder_prompt": {"prompt_token_ids": [2, 1, 9]},
        }
        for prompt in PROMPTS
    ]
    return completions(make_llm(model).generate(inputs, sampling(), use_tqdm=False))


def registry():
    """Each architecture, and its class or the failure to import it."""
    from vllm.model_executor.models import ModelRegistry

    return {
        name: attempt(lambda name=name: ModelRegistry.resolve_model_cls([name])[0].__name__)
        for name in ModelRegistry.get_supported_archs()
    }


def run_all(folders):
    return {
        **{
            name: attempt(generate, folders[name], load_format="dummy", swap_space=0)
            for name in DUMMIES
        },
        **{name: attempt(make_llm, folders[name]) for name in KERNELS},
        **{name: attempt(see, folders[name], prompt) for name, (_, prompt) in SEEING.items()},
        "embedding": attempt(embed, folders["embedding"]),
        "bert": since("0.6.4") and attempt(embed, folders["bert"]),
        **{name: attempt(generate, folders[name]) for name in LATER},
        "registry": registry(),
        # Last, since its runner forces an attention backend on the whole process.
        "bart": attempt(translate, folders["bart"]),
    }


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    configs = {**DUMMIES, **{name: config for name, (config, _) in KERNELS.items()}}
    mistral = hf.AutoConfig.from_pretrained(tiny("mistral", sliding_window=8))
    decoder = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
    bart = tiny("bart", encoder_layers=1, encoder_ffn_dim=96, num_hidden_layers=..., **decoder)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(bart)
    model.final_logits_bias.copy_(torch.linspace(-1, 1, model.config.vocab_size))
    bart = save_random(new("bart"), model)
    vision.save_tokenizer(bart)
    return {
        **{name: config_only(new(name), name, config) for name, config in configs.items()},
        **{name: save(new(name)) for name, (save, _) in SEEING.items()},
        "embedding": save_random(new("embedding"), hf.MistralModel(mistral)),
        "bart": bart,
        "bert": save_random(new("bert"), hf.BertModel(hf.BertConfig(256, 64, 2, 4, 96))),
        **{name: tiny(kind, **settings) for name, (kind, settings) in LATER.items()},
    }


@pytest.fixture(scope="module")
def results(folders):
    return fresh(run_all, folders)


def assert_follows(logits, completion):
    table = logits[0, -len(completion.tokens) :].log_softmax(-1)
    assert completion.tokens == table.argmax(-1).tolist()
    assert worst_error(table, completion.logprobs) < TOLERANCE


@pytest.mark.parametrize("name", DUMMIES)
def test_an_architecture_with_no_reference_runs(results, name):
    logprobs = [[[*step.values()][:5] for step in own.logprobs] for own in outcome(results[name])]
    assert torch.tensor(logprobs).shape == (len(PROMPTS), 12, 5)
    assert torch.tensor(logprobs).isfinite().all()


@pytest.mark.parametrize("name", KERNELS)
def test_what_needs_a_missing_kernel_is_refused_before_weights_load(results, name):
    assert KERNELS[name][1] in refusal(results[name])  # the folder has no weights


@pytest.mark.parametrize("name", SEEING)
@torch.no_grad()
def test_a_model_that_sees_matches_transformers(results, folders, name):
    model = hf.AutoModelForImageTextToText.from_pretrained(folders[name])
    processor = hf.AutoImageProcessor.from_pretrained(folders[name], use_fast=False)
    first, second = outcome(results[name])
    for seed, completion in enumerate((first, second)):
        tokens = torch.tensor([completion.prompt + completion.tokens[:-1]])
        pixels = processor(vision.picture(seed), return_tensors="pt")
        assert_follows(model(input_ids=tokens, **pixels).logits, completion)


@torch.no_grad()
def test_bart_matches_transformers(results, folders):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folders["bart"])
    assert len(outcome(results["bart"])) == len(PROMPTS)
    for prompt, completion in zip(PROMPTS, results["bart"]):
        decoded = torch.tensor([completion.prompt + completion.tokens[:-1]])
        assert_follows(model(torch.tensor([prompt]), decoder_input_ids=decoded).logits, completion)


@torch.no_grad()
def test_embeddings_match_transformers(results, folders):
    model = hf.AutoModel.from_pretrained(folders["embedding"])
    last = torch.stack([model(torch.tensor([own])).last_hidden_state[0, -1] for own in PROMPTS])
    expected = torch.nn.functional.normalize(last)
    torch.testing.assert_close(torch.tensor(outcome(results["embedding"])), expected)


@only_since("0.6.4", "there is no such class")
@torch.no_grad()
def test_an_encoder_alone_matches_transformers(results, folders):
    model = hf.AutoModel.from_pretrained(folders["bert"])
    first = torch.stack([model(torch.tensor([own])).last_hidden_state[0, 0] for own in PROMPTS])
    expected = torch.nn.functional.normalize(first)
    torch.testing.assert_close(torch.tensor(outcome(results["bert"])), expected)


@pytest.mark.parametrize("name", LATER)
def test_a_model_stays_right_when_a_release_gains_a_class_for_it(results, folders, name):
    assert_matches(folders[name], results[name])


def test_every_class_in_the_registry_imports(results):
    # These need vLLM's `audio` extra, or a GPU for their kernels.
    # MiniCPM-o needs a table of Whisper's classes that transformers has dropped.
    apart = ("Qwen2Audio", "Bamba", "Mamba2", "Zamba2", "Plamo2", "MiniMax", "MiniCPMO")
    failed = [name for name, own in results["registry"].items() if isinstance(own, Failure)]
    assert [name for name in failed if not name.startswith(apart)] == []


@only_before("0.6.3", "there are classes that the table leaves out")
def test_the_manual_gives_every_architecture_its_evidence(results):
    listed = json.loads((ROOT / "docs/data/stock.json").read_text())
    assert sorted(name for names in listed.values() for name in names) == sorted(
        results["registry"]
    )
    assert set(listed["Untested: runs on dummy weights"]) == set(DUMMIES)
    tiny = listed["Real weights"] + listed["Tiny random weights"]
    assert len(tiny) == len([*ARCHITECTURES, *SEEING, "bart", "embedding"])
