"""Requests with images, sound and not, for a tiny LLaVA and a tiny Qwen2-VL."""

import io

from support.engines import attempt, completions, make_llm, prompts_of, sampling
from support.vision import END, IMAGE, START, VIDEO, picture

[TEXT, LONG] = [[token % 200 + 3 for token in prompt] for prompt in prompts_of(9, 60)]
SLOT = [START, IMAGE, END]
#: What each refusal must say.
UNSOUND = {
    "a placeholder too many": "holds 2 of the image placeholder .* has 1 image",
    "a placeholder too few": "holds 1 of the image placeholder .* has 2 image",
    "no placeholder": "holds 0 of the image placeholder .* has 1 image",
    "too many images": "has 3 image inputs, and limit_mm_per_prompt allows 2",
    "a path": r"multi_modal_data, image \(str\)",
    "no dict": "multi_modal_data must be a dict",
    "an unknown kind": r"multi_modal_data, .*smell \(int\)",
    "cut short": "multi_modal_data, image .*truncated",
    "vast": "20000 by 20000 pixels. It may have from 1 to 250,000,000",
    "thin": "1 by 600 pixels.* at most 500 times",
    "empty": "0 by 0 pixels",
    "too long once expanded": "max_model_len",
    "embeddings of another width": "multi_modal_data",
}


def asking(prompt, image=None, **data):
    data = {"image": image, **data} if image is not None else data
    return {"prompt_token_ids": list(prompt), **({"multi_modal_data": data} if data else {})}


def sound():
    return [
        asking([5, *SLOT, *TEXT], picture(0)),
        asking([*LONG[:-3], *SLOT]),  # without an image, a placeholder is text
        asking([*TEXT, *SLOT, 6, *SLOT, *LONG], [picture(1), picture(2)]),
        asking([5, *SLOT, 7, START], picture(3, (84, 84))),
    ]


def _unsound():
    import torch
    from PIL import Image

    one, file = [5, *SLOT, 7], io.BytesIO()
    picture(0).save(file, "JPEG")
    return {
        "a placeholder too many": asking([IMAGE, *one], picture(0)),
        "a placeholder too few": asking(one, [picture(0)] * 2),
        "no placeholder": asking(TEXT, picture(0)),
        "too many images": asking(one * 3, [picture(0)] * 3),
        "a path": asking(one, "cat.png"),
        "no dict": {"prompt_token_ids": one, "multi_modal_data": [picture(0)]},
        "an unknown kind": asking(one, picture(0), smell=1),
        "cut short": asking(one, Image.open(io.BytesIO(file.getvalue()[:-900]))),
        "vast": asking(one, Image.new("1", (20000, 20000), None)),
        "thin": asking(one, Image.new("RGB", (1, 600))),
        "empty": asking(one, Image.new("RGB", (0, 0))),
        "too long once expanded": asking([*one, *[9] * 250], picture(0)),
        "embeddings of another width": asking(one, torch.ones(2, 4, 32)),
    }


def start(model, **arguments):
    return make_llm(model, limit_mm_per_prompt={"image": 2}, **arguments)


def answers(llm, requests, **settings):
    return completions(llm.generate(requests, sampling(**settings), use_tqdm=False))


def says_placeholders(output, logits):
    """A logits processor, for a model that happens to generate the ids that mark images."""
    if len(output) in (1, 2, 3):
        logits[(START, IMAGE, VIDEO)[len(output) - 1]] += 100
    return logits


FORCED = {"logits_processors": [says_placeholders], "max_tokens": 40}
MODES = {
    "chunked": {"enable_chunked_prefill": True, "max_num_batched_tokens": 32, "max_num_seqs": 4},
    "preempted": {"num_gpu_blocks_override": 12, "max_model_len": 144},
}
MODES["both"] = {**MODES["chunked"], **MODES["preempted"]}


def together(model, mode):
    """The answers in one batch, and how often a request was preempted."""
    llm = start(model, **MODES[mode])
    results = answers(llm, sound() * 2, **FORCED)
    return results, llm.llm_engine.scheduler[0].num_cumulative_preemption


def everything(model):
    llm = start(model)
    results = {
        name: attempt(answers, llm, [sound()[0], request]) for name, request in _unsound().items()
    }
    results["alone"] = [answers(llm, [request], **FORCED)[0] for request in sound()]
    results.update({mode: attempt(together, model, mode) for mode in MODES})
    late = asking([*LONG, *SLOT], picture(0))
    results["late"] = attempt(answers, start(model, **MODES["chunked"]), [late])
    return results
