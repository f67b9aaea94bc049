"""A tiny Llama that recites scripts. Its weights make each token follow from the one before it.

The prompt's last token is a cue, which picks the script. Where guided decoding takes the model off
its script, it prefers to end, and then to close what is open.
"""

import json

#: By cue. No token spans two parts, and a part in `SPECIAL` is that token.
THOUGHT, ANSWER = "It is warm.", "It is 20 °C in Zürich."
ARGUMENTS = [{"city": "Zürich", "days": 2}, {}, {"where": {"at": [1, {"x": '"}</tool_call>'}]}}]


def _call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


SCRIPTS = {
    "[answer]": [f"<think>\n{THOUGHT}\n</think>", f"\n\n{ANSWER}"],
    "[call]": ["<think>\nI need a tool.\n</think>", "\n\n", _call("weather", ARGUMENTS[0])],
    "[calls]": [
        "Let me see.\n" + "\n".join(map(_call, ("weather", "now", "find"), ARGUMENTS)),
    ],
    "[wrong]": ["<tool_call>", '\n{"name": "weather", "arguments": {"days": 0}}\n</tool_call>'],
    "[coder]": ["<tool_call>\n<function=now>\n</function>\n</tool_call>"],
    "[mistral]": ["[TOOL_CALLS]", '[{"name": "now", "arguments": {}}]'],
    "[harmony]": [
        *(
            "<|channel|>",
            "commentary to=functions.weather ",
            "<|constrain|>",
            "json",
            "<|message|>",
        ),
        *('{"days": 3}', "<|call|>", "and on"),
    ],
    "<think>": ["Begun for me.</think>", "Done."],
    "</think>": ["At once."],
}
SPECIAL = ["</s>", "[TOOL_CALLS]", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"]
TEMPLATE = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}"
    "{% if enable_thinking is false %}</think>"
    "{% elif messages[-1].role == 'tool' %}[answer]"
    "{% else %}{{ messages[-1].content }}{% endif %}"
)
_WIDTH = 512


def _cut(text, taken):
    """Into pieces of a few characters, each of which is no other token's text."""
    pieces, piece = [], ""
    for character in text:
        piece += character
        # Within a grammar, the start of this tag has the rest forced.
        if len(piece) >= 3 and piece not in taken and not "<think>".startswith(piece):
            pieces, piece = [*pieces, piece], ""
            taken.add(pieces[-1])
    while piece and pieces and (len(piece) < 2 or piece in taken):
        piece = pieces.pop() + piece
    assert piece not in taken, piece
    taken.update(filter(None, [piece]))
    return [*pieces, *filter(None, [piece])]


def byte_tokenizer(pieces=(), added=(), special=("</s>",), **settings):
    """Every byte, and `pieces`, which only a model writes. The first special token is the EOS."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [*sorted(splitter.alphabet()), *(splitter.pre_tokenize_str(p)[0][0] for p in pieces)]
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=special[0], additional_special_tokens=special, **settings
    )
    tokenizer.add_tokens(list(added))
    return tokenizer


def save_parrot(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    added = [*SCRIPTS, "<tool_call>", "</tool_call>"]
    taken = {*added, *SPECIAL}
    chains = [
        [cue, *(own for part in parts for own in ([part] if part in taken else _cut(part, taken)))]
        for cue, parts in SCRIPTS.items()
    ]
    pieces = [own for chain in chains for own in chain if own not in (*added, *SPECIAL)]
    tokenizer = byte_tokenizer(pieces, added, SPECIAL, chat_template=TEMPLATE)
    ids = {tokenizer.decode([token]): token for token in range(len(tokenizer))}
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 16, "num_attention_heads": 8}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(LlamaConfig(len(tokenizer), num_hidden_layers=1, **sizes, **ends))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        model.model.embed_tokens.weight.fill_diagonal_(1)
        head = model.lm_head.weight  # whose input is one-hot, times the root of the width
        for liking, text in enumerate(["{", '"', "]", "}", "</s>"], 1):
            head[ids[text]] = liking
        for chain in chains:
            for before, after in zip(chain, chain[1:]):
                head[ids[after], ids[before]] = 6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
