"""Tokenizers of other releases of transformers give the ids that they gave there."""

import inspect
import json
import textwrap

import pytest

from support.engines import attempt, outcome
from support.process import fresh, python
from support.skipping import assert_needed, with_and_without

TEXTS = ["the cat, 123 <x> été\n  sat", " on", "<s>the</s> mat", "it 's a . cat ?", ""]
TEMPLATE = "{{ bos_token }}{{ image_token }}{{ messages[0].content }}"
KINDS = ("generic", "prefixed", "named", "Llama", "Llama without BOS", "Gemma", "GPT2", "Qwen2")

OLD_PAD = """
    from transformers import PreTrainedTokenizer

    class OldTokenizer(PreTrainedTokenizer):
        vocab_size = 128

        def get_vocab(self):
            return {chr(code): code for code in range(128)}

        def _tokenize(self, text):
            return list(text)

        def _convert_token_to_id(self, token):
            return ord(token)

        def _convert_id_to_token(self, code):
            return chr(code)

        def _pad(self, encoded_inputs, max_length=None, padding_strategy=None,
                 pad_to_multiple_of=None, return_attention_mask=None):
            ids = encoded_inputs["input_ids"]
            padding = [0] * ((max_length or 0) - len(ids))
            left = self.padding_side == "left"
            return {"input_ids": padding + ids if left else ids + padding}
"""


def behaviour(tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    chat = [{"role": "user", "content": "the cat"}]
    return {
        "ids": ids,
        "text": [tokenizer.decode(own, skip_special_tokens=True) for own in ids],
        "special": sorted(tokenizer.all_special_ids),
        "size": len(tokenizer),
        "chat": tokenizer.apply_chat_template(chat, tokenize=False),
    }


def reads(root, kind="generic"):
    from vllm.transformers_utils.tokenizer import get_tokenizer

    return behaviour(get_tokenizer(root / kind))


def read_all(root):
    results = {kind: attempt(reads, root, kind) for kind in KINDS}
    checks = {"config.tokenizer": pads, "config.tokenizer_files": reads}
    return {**results, **with_and_without(checks, root)}


def pads(root):
    from vllm.transformers_utils.tokenizer import get_tokenizer

    tokenizer = get_tokenizer(str(root / "old"), trust_remote_code=True)
    assert tokenizer.encode("ab") == [97, 98]
    padded = {"padding": "max_length", "max_length": 3}
    assert tokenizer.encode("ab", padding_side="left", **padded) == [0, 97, 98]
    assert tokenizer.encode("ab", **padded) == [97, 98, 0]


SAVE = """
    import json
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    def trained(splitter):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = splitter
        trainer = trainers.BpeTrainer(
            special_tokens=["<unk>", "<s>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        tokenizer.train_from_iterator(["the cat sat on the mat"], trainer)
        return tokenizer

    def generic(prefix, extra):
        tokenizer = trained(pre_tokenizers.ByteLevel(add_prefix_space=prefix))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        return hf.TokenizersBackend(
            tokenizer_object=tokenizer, bos_token="<s>", extra_special_tokens=extra
        )

    def of_class(name, splitter, **settings):
        model = json.loads(trained(splitter).to_str())["model"]
        return getattr(hf, name + "Tokenizer")(
            vocab=model["vocab"], merges=list(map(tuple, model["merges"])), bos_token="<s>",
            extra_special_tokens=["<x>"], **settings,
        )

    spaces, in_bytes = pre_tokenizers.Metaspace(), pre_tokenizers.ByteLevel()
    tokenizers = {
        "generic": generic(False, ["<x>"]),
        "prefixed": generic(True, ["<x>"]),
        "named": generic(False, {"image_token": "<x>"}),
        "Llama": of_class("Llama", spaces, add_bos_token=True, add_prefix_space=True),
        "Llama without BOS": of_class("Llama", spaces, add_bos_token=False),
        "Gemma": of_class("Gemma", spaces, add_bos_token=False),
        "GPT2": of_class("GPT2", in_bytes, add_bos_token=True),
        "Qwen2": of_class("Qwen2", in_bytes),
    }
    for kind, tokenizer in tokenizers.items():
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(kind)
    read = hf.AutoTokenizer.from_pretrained
    print(json.dumps({kind: behaviour(read(kind)) for kind in tokenizers}))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory, transformers_site):
    """The folder of all tokenizers, and how each behaves in transformers 5, which saved it."""
    root = tmp_path_factory.mktemp("tokenizers")
    shared = f"TEXTS, TEMPLATE = {TEXTS!r}, {TEMPLATE!r}\n{inspect.getsource(behaviour)}"
    done = python(shared + textwrap.dedent(SAVE), cwd=root, path=[transformers_site("5")])
    (root / "old").mkdir()
    (root / "old/old.py").write_text(textwrap.dedent(OLD_PAD))
    config = {"auto_map": {"AutoTokenizer": ["old.OldTokenizer", None]}, "pad_token": "\0"}
    config["tokenizer_class"] = "OldTokenizer"
    (root / "old/tokenizer_config.json").write_text(json.dumps(config))
    return root, json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module", params=["4.57", "4.45"])
def results(request, saved, transformers_site):
    path = [transformers_site("4.45")] if request.param == "4.45" else []
    return fresh(read_all, saved[0], path=path, env={"HF_MODULES_CACHE": saved[0] / "modules"})


@pytest.mark.parametrize("kind", KINDS)
def test_it_behaves_as_in_transformers_5(results, saved, kind):
    assert outcome(results[kind]) == saved[1][kind]


#: What goes wrong without each patch.
SYMPTOMS = {
    "config.tokenizer": "unexpected keyword argument 'padding_side'",
    "config.tokenizer_files": "Failed to load the tokenizer",
}


@pytest.mark.parametrize("patch", SYMPTOMS)
def test_the_patch_is_needed(results, patch):
    assert_needed(results[patch], SYMPTOMS[patch])
