"""Seeded requests over every sampling parameter, and the tiny models that they are sent to."""

import base64
import io
import string
from pathlib import Path

from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, save_random, save_tiny
from support.vision import IMAGE, picture, save_llava

CONTEXT = 384
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
GUIDES = [
    {"guided_regex": "[a-f]{2,9} [0-9]+"},
    {"guided_choice": ["yes", "no", "never"]},
    {"guided_json": _SCHEMA},
    {"guided_json": _SCHEMA, "guided_decoding_backend": "lm-format-enforcer"},
    {"guided_grammar": 'start: "(" start ")" | "a" | "b" start'},
]


def save_tokenizer(folder):
    """Few tokens, so that stop strings occur, and some that are only part of a character."""
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(letters, _)] = splitter.pre_tokenize_str(string.printable[:95] + "\né€")
    pairs = (a + b for a in "Ġetaoinsrl" for b in string.ascii_lowercase)
    words = ["<pad>", "<s>", "</s>", *letters, *pairs][:VOCABULARY]
    words[IMAGE] = "<image>"
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ["<image>"]}
    hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, pad_token="<pad>", **special
    ).save_pretrained(folder)
    return str(folder)


def save_models(root):
    from transformers import AutoConfig, AutoModel

    root = Path(root)
    text = save_tiny(root / "text", "llama", max_position_embeddings=CONTEXT)
    draft = save_tiny(root / "draft", "llama", max_position_embeddings=CONTEXT, num_hidden_layers=1)
    adapters = [save_adapter(root / name, text, seed)[0] for seed, name in enumerate("abc")]
    mistral = AutoConfig.from_pretrained(save_tiny(root / "mistral", "mistral"))
    embedding = save_random(root / "embedding", AutoModel.from_config(mistral))
    return {
        "embedding": save_tokenizer(embedding),
        "text": save_tokenizer(text),
        "draft": save_tokenizer(draft),
        "vision": save_tokenizer(save_llava(root / "vision")),
        "adapters": dict(zip("abc", adapters)),
    }


def image_part(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def request(chance, *, adapters=(), images=False, forks=True, guides=False):
    """A valid body for the completions route, or for the chat route if it has `messages`."""
    body = {"model": chance.choice(["m", *adapters]), "max_tokens": chance.randint(1, 24)}

    def maybe(odds, **choices):
        if hit := chance.random() < odds:
            body.update({name: chance.choice(values) for name, values in choices.items()})
        return hit

    body["temperature"] = chance.choice([0, 0, 0.5, 1, 1.6])
    # Without a seed, a sampled request is only a neighbour, unless top_k leaves it one choice.
    if not maybe(0.75 if body["temperature"] else 0.2, seed=range(1000)):
        maybe(0.5, top_k=[1])
    elif body["temperature"] and forks and maybe(0.35, n=[2, 3]):
        maybe(0.2, best_of=[4])
    maybe(0.2 * ("top_k" not in body), top_k=[2, 20])
    maybe(0.2, top_p=[0.3, 0.9])
    maybe(0.15, min_p=[0.2, 0.6])
    maybe(0.3, repetition_penalty=[0.7, 1.3, 2])
    maybe(0.2, presence_penalty=[-1, 1.5])
    maybe(0.2, frequency_penalty=[-0.5, 2])
    maybe(0.25, stop=["e", ["t", " a"], ["ta", "on", "é"], ["s", "longer"]])
    maybe(0.15, stop_token_ids=[list(range(100, 125)), [7]])
    maybe(0.2, include_stop_str_in_output=[True])
    maybe(0.3, ignore_eos=[True])
    maybe(0.2, skip_special_tokens=[False])
    maybe(0.1, spaces_between_special_tokens=[False])
    maybe(0.15, logit_bias=[{"2": 3, "17": 4}, {str(token): -100 for token in range(3, 200)}])
    if guides and maybe(0.2):
        body.update(chance.choice(GUIDES), ignore_eos=False)
    else:
        maybe(0.2, min_tokens=range(body["max_tokens"] + 1))

    longest = 45 if "n" in body else 200 if images else CONTEXT - body["max_tokens"]
    length = min(chance.choice([1, 2, 15, 16, 17, 32, 45, 45, 70, 130, 300, CONTEXT]), longest)
    maybe(0.1, truncate_prompt_tokens=[1, 20])
    if chance.random() < (0.6 if images else 0.25):
        content = [{"type": "text", "text": _text(chance, max(length - 25, 1))}]
        if images and chance.random() < 0.8:
            body.pop("truncate_prompt_tokens", None)  # which could cut the placeholder off
            content.append(image_part(chance.randrange(5)))
        body["messages"] = [{"role": "user", "content": content}]
        maybe(0.4, logprobs=[True], top_logprobs=[0, 1, 4])
        maybe(0.1, echo=[True], add_generation_prompt=[False, True])
    else:
        make = chance.choice([_text, _ids])
        prompts = [make(chance, length) for _ in range(chance.choice([1, 1, 1, 2, 5]))]
        body["prompt"] = prompts if len(prompts) > 1 else prompts[0]
        maybe(0.4, logprobs=[0, 1, 5])
        maybe(
            0.1 * ("guided" not in str(body)), allowed_token_ids=[[5, 6, 2], list(range(40, 140))]
        )
        if maybe(0.3, echo=[True]) and maybe(0.2, max_tokens=[0]):
            body.pop("min_tokens", None)
    maybe(0.15, prompt_logprobs=[0, 3])
    return body


def is_decided(body):
    return not body["temperature"] or "seed" in body or body.get("top_k") == 1


def can_stream(body):
    return "best_of" not in body and "prompt_logprobs" not in body


def _ids(chance, length):
    """Often with a shared start, for the prefix cache, and with repeats, for drafts."""
    stem = [(7 * place + place // 9) % 23 + 3 for place in range(length)]
    shared = chance.choice([0, length // 2, length])
    return stem[:shared] + [chance.randrange(3, IMAGE) for _ in range(length - shared)]


def _text(chance, length):
    """One token a byte."""
    text = "the same old start " * chance.choice([0, 2, 9])
    text += "".join(chance.choices("etaoin sé€", k=length))
    return text.encode()[:length].decode(errors="ignore") or "a"
