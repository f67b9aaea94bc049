"""Prompts with images, put to vLLM and to transformers' own `generate`."""

import asyncio
import json
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from support import image_text, reference
from support.engines import Failure, attempt, completions, make_async_engine, make_llm, sampling
from support.vision import picture

_USUAL = {"max_model_len": 512, "limit_mm_per_prompt": {"image": 3}, "max_num_seqs": 8}
NGRAMS = {
    "speculative_model": "[ngram]",
    "num_speculative_tokens": 2,
    "ngram_prompt_lookup_max": 2,
    "use_v2_block_manager": True,
}


@dataclass
class Scene:
    #: With `{image}` and `{video}` where they go.
    text: str
    #: Each is a seed and a size.
    images: list = field(default_factory=list)
    frames: int = 0
    settings: dict = field(default_factory=dict)

    def words(self, folder):
        return self.text.format(**json.loads(Path(folder, "marks.json").read_text()))

    def data(self):
        import numpy as np

        data = {"image": [picture(*own) for own in self.images]} if self.images else {}
        if self.frames:
            data["video"] = np.stack([picture(n, (64, 96)) for n in range(self.frames)])
        return data

    def prompt(self, folder):
        more = {"mm_processor_kwargs": self.settings} if self.settings else {}
        return {"prompt": self.words(folder), "multi_modal_data": self.data(), **more}


A, B, C = (1, (56, 56)), (2, (56, 56)), (3, (70, 140))
_TAIL = " and tell the whole story of what is there to see"
SCENES = [
    Scene("Look\n{image}\nWhat is it?", [A]),
    Scene("There is no picture in this one."),
    Scene("{image} a {image}{image}", [C, B, A]),
    Scene("Here, after a long opening, is one: {image}" + _TAIL, [A]),
    Scene("Here, after a long opening, is one: {image}" + _TAIL, [B]),
]
FILMS = [Scene("A film: {video} Go on.", frames=4), Scene("{video} then {image}!", [C], frames=6)]


def scenes_for(model_type):
    return SCENES + FILMS * model_type.startswith("qwen")


def seeing_llm(folder, **arguments):
    return make_llm(folder, **{**_USUAL, **arguments})


def show(llm, scenes, lora_request=None, **settings):
    prompts = [own.prompt(llm.llm_engine.model_config.model) for own in scenes]
    params = sampling(**{"max_tokens": 8, **settings})
    return completions(llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request))


def in_stages(folder, scenes):
    """Only the asynchronous engine takes a pipeline."""

    async def last_of(engine, scene):
        stream = engine.generate(scene.prompt(folder), sampling(max_tokens=8), uuid4().hex)
        return [result async for result in stream][-1]

    async def run():
        engine = make_async_engine(folder, **_USUAL, pipeline_parallel_size=2)
        try:
            return completions(await asyncio.gather(*(last_of(engine, own) for own in scenes)))
        finally:
            engine.shutdown_background_loop()

    return folder, scenes, asyncio.run(run())


def save_each(root, cases):
    """`cases` maps a name to a model type and changes. One that fails gives a `Failure`."""
    return {
        name: _or_failure(image_text.save, Path(root, name.replace(" ", "_")), kind, **changes)
        for name, (kind, changes) in cases.items()
    }


def all_of_them():
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return transformers.__version__, dict(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def save_working(root, model_types):
    """As `save_each`, for those from which transformers itself can generate."""

    def working(model_type):
        folder = image_text.save(Path(root, model_type), model_type)
        processor, model = _load(folder)
        for scene in SCENES[:3]:
            inputs = _inputs(processor, folder, scene)
            assert inputs["input_ids"].numel() < 4000, "its images have too many tokens"
            assert forced(model, inputs, [5, 6]).isfinite().all(), "it gives NaN"
        return folder

    return {name: _or_failure(working, name) for name in model_types}


def sweep_each(folders):
    def run(folder):
        chunks = {"enable_chunked_prefill": True, "max_num_batched_tokens": 320}
        return (
            folder,
            SCENES[:3],
            show(seeing_llm(folder, max_model_len=4096, **chunks), SCENES[:3]),
        )

    return {name: attempt(run, folder) for name, folder in folders.items()}


def faults(cases):
    """For each folder with its scenes and completions: what is wrong, or None."""
    assert "vllm" not in sys.modules
    return {name: _or_failure(_assert_right, *case) for name, case in cases.items()}


def _or_failure(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return Failure(type(error).__name__, str(error), traceback.format_exc(), "")


def _load(folder):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    return AutoProcessor.from_pretrained(folder), model.float()


def _inputs(processor, folder, scene):
    import torch

    data, given = scene.data(), {}
    if "image" in data:
        given.update(images=[data["image"]], images_kwargs=dict(scene.settings))
    if "video" in data:
        given.update(videos=[data["video"]], videos_kwargs={"do_sample_frames": False})
    inputs = processor(text=[scene.words(folder)], **given, return_tensors="pt")
    return inputs.to(torch.float32)  # Llama 4's processor gives 16 bits


def _assert_right(folder, scenes, results, tolerance=reference.TOLERANCE):
    processor, model = _load(folder)
    assert len(results) == len(scenes) > 0
    for scene, result in zip(scenes, results):
        inputs = _inputs(processor, folder, scene)
        assert result.prompt == inputs["input_ids"][0].tolist(), scene
        table = forced(model, inputs, result.tokens)
        assert (error := reference.worst_error(table, result.logprobs)) < tolerance, (scene, error)


def forced(model, inputs, tokens):
    """The log-probabilities at each step of `generate`, as it is made to give these tokens."""
    import torch

    model.generation_config.eos_token_id = None
    start = inputs["input_ids"].shape[1]
    steps = model.generate(
        **inputs,
        max_new_tokens=len(tokens),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(steps.logits).float().log_softmax(-1)
