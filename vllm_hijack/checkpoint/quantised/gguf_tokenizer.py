"""The tokenizer in a GGUF file, where it is a byte-level one whose way of splitting is known.

transformers' reader mistakes the end token, adds a start token, and splits every text as GPT-2's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast

from vllm_hijack.checkpoint.quantised.gguf_header import Header
from vllm_hijack.core.errors import UnsupportedError, shorten

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: By the file's name for a way of splitting, the most digits in a piece, or 0 for GPT-2's pieces.
_DIGITS = {"gpt-2": 0, "smollm": 0, "qwen2": 1, "deepseek-r1-qwen": 1, "llama-bpe": 3}
_CONTROL, _USERS = 3, 4


@contextmanager
def tokenizer_folder(path: str) -> Iterator[str]:
    """A folder with the tokenizer's files, as transformers saves them."""
    values = Header(path).values
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in values.items()}
    kind, way = own.get("model"), own.get("pre")
    if kind != "gpt2" or way not in _DIGITS or not {"tokens", "merges"} <= own.keys():
        raise UnsupportedError(
            f"The tokenizer in {path} (model={shorten(kind)}, pre={shorten(way)}) can't be rebuilt "
            "exactly. Set tokenizer to the model that the file was made from."
        )
    tokens, digits = list(own["tokens"]), _DIGITS[way]
    merges = [tuple(pair.split(" ")) for pair in own["merges"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    made = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=way == "llama-bpe"))
    steps = [splitters.Split(Regex(_WORDS % digits), "isolated")] if digits else []
    steps += [splitters.Digits(individual_digits=True)] * (way == "smollm")
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not digits))
    made.pre_tokenizer, made.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    if digits == 1:
        made.normalizer = normalizers.NFC()
    types = zip(tokens, own["token_type"].tolist() if "token_type" in own else ())
    whole = [(token, mark == _CONTROL) for token, mark in types if mark in (_CONTROL, _USERS)]
    made.add_tokens([AddedToken(text, special=is_it, normalized=False) for text, is_it in whole])
    ends = {
        name: tokens[own[f"{name}_id"]]
        for name in ("bos_token", "eos_token")
        if f"{name}_id" in own
    }
    if "bos_token" in ends and own.get("add_bos_token", way == "llama-bpe"):
        special = [{"id": "start", "ids": [own["bos_token_id"]], "tokens": [ends["bos_token"]]}]
        made.post_processor = processors.TemplateProcessing("start $A", "start $A $B", special)
    settings = {"chat_template": own.get("tokenizer.chat_template"), **ends}
    with TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(
            tokenizer_object=made, clean_up_tokenization_spaces=False, **settings
        ).save_pretrained(folder)
        yield folder
