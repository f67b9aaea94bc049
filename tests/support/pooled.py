"""Checkpoints that pool, and what sentence-transformers and transformers make of texts with them.

The functions that judge run in `installs.judges_python`, without vLLM or vllm_hijack.
"""

import json
import shutil
from pathlib import Path

from support.checkpoints import save_random
from support.installs import judges_python
from support.process import fresh

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin Is The Capital Of Germany.",
    "Quantum Chromodynamics Explains Quarks.",
    "berlin is the capital of germany!",
    "Москва — столица России. 東京は日本の首都です。 مرحبا بالعالم",
    "Crème brûlée, naïve café 🙂",
    "  spaces around  ",
    "",
    "The long road goes on and on, past Rivers and over Hills. " * 70 + "And then it ends.",
    "A text that has as many words as the next one, or about that",
    "A text that has as many words as the last one, or about as many",
]
#: One text against each of `TEXTS`, and then pairs in which either side or both are too long.
PAIRS = [("What is the capital of Germany?", text) for text in TEXTS]
PAIRS += [(TEXTS[7], TEXTS[0]), (TEXTS[7], TEXTS[7][5:]), (TEXTS[7][9:], TEXTS[7])]
_SMALL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 98,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def _save_tokenizer(folder, types, length):
    """One that tells cases apart, and ends a text with a token of its own."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ends = [("<s>", 0), ("</s>", 2)]
    letters.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=ends
    )
    PreTrainedTokenizerFast(
        tokenizer_object=letters,
        pad_token="<pad>",
        model_max_length=length,
        model_input_names=["input_ids", *["token_type_ids"] * types, "attention_mask"],
    ).save_pretrained(folder)


def save(folder, kind, stated_length=96, **settings):
    """`kind` is the name of a class of transformers'."""
    import torch
    import transformers

    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    _save_tokenizer(folder, kind.config_class.model_type == "bert", stated_length)
    return save_random(folder, kind(kind.config_class(**{**_SMALL, **settings})))


def add_older_files(folder, modes, *after, whole=None, **text):
    """As sentence-transformers 2 wrote them. `after` has "Normalize", or a layer's two widths."""
    import torch
    from safetensors.torch import save_file

    folder, modules = Path(folder), [("Transformer", "")]
    keys = {f"pooling_mode_{mode}": True for mode in modes.split()}
    for own in ("Pooling", *after):
        name = own if isinstance(own, str) else "Dense"
        modules.append((name, f"{len(modules)}_{name}"))
        if name == "Normalize":  # whose empty folder a Git repository loses
            continue
        (inner := folder / modules[-1][1]).mkdir()
        settings = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, **keys}
        if name == "Dense":
            tanh = "torch.nn.modules.activation.Tanh"
            settings = {"in_features": own[0], "out_features": own[1], "activation_function": tanh}
            tensors = {
                "linear.weight": torch.randn(own[::-1]) / 9,
                "linear.bias": torch.randn(own[1]),
            }
            save_file(tensors, inner / "model.safetensors")
        (inner / "config.json").write_text(json.dumps(settings))
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
        for n, (name, path) in enumerate(modules)
    ]
    files = {"modules": listed, "sentence_bert_config": text, "config_sentence_transformers": whole}
    for name, content in files.items():
        if content:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def variant(folder, source):
    return str(shutil.copytree(source, folder))


def in_judge(function, *args):
    env = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    return fresh(function, *args, python=judges_python(), env=env)


def verdicts(embedders, cross_encoders, classifiers, resaved):
    """By name. `resaved` maps a name to a folder for that model in the newer format."""
    import torch
    import transformers as hf
    from sentence_transformers import CrossEncoder, SentenceTransformer

    found = {}
    for name, folder in {**embedders, **cross_encoders}.items():
        model = (SentenceTransformer if name in embedders else CrossEncoder)(folder, device="cpu")
        # One at a time, so that no padding is the judge's.
        run, inputs = (model.encode, TEXTS) if name in embedders else (model.predict, PAIRS)
        found[name] = found[f"{name}, saved anew"] = run(inputs, batch_size=1).tolist()
        if name in resaved:
            model.save(resaved[name], create_model_card=False)
    for name, folder in classifiers.items():
        [kind] = hf.AutoConfig.from_pretrained(folder).architectures
        model = getattr(hf, kind).from_pretrained(folder, attn_implementation="eager")
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        inputs = (tokenizer(t, truncation=True, max_length=96, return_tensors="pt") for t in TEXTS)
        with torch.no_grad():
            found[name] = [model(**own)[0][0].tolist() for own in inputs]
    return found
