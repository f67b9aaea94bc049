"""Check on a stand-in that images taken one at a time give what transformers' own forward gives.

Both are stopped at the door, and their arguments compared. The text's probe has covered the rest.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vllm_hijack.compat import old_torch
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.log import logger
from vllm_hijack.models.backend import packed
from vllm_hijack.models.backend.plan import pattern_of
from vllm_hijack.models.backend.stand_in import StandIn, alike, brief
from vllm_hijack.models.vision import blocks, cost, door, tiles
from vllm_hijack.models.vision.plan import Marker, Media, Reach, Seen, Sights, Span, Vision
from vllm_hijack.models.vision.processor import Processor
from vllm_hijack.models.vision.prompt import Reader, runs_of
from vllm_hijack.models.vision.tower import Tower, on_device

# Wide, so that a processor that cuts tiles cuts few. Two sizes, so that padding shows.
_SIZES = ((84, 336), (64, 160))
_FRAMES = 4
_COMPARED_APART = ("attention_mask", "position_ids", "cache_position")


def probe(model: Any, vision: Vision, model_config: Any) -> Vision:
    """Complete `vision`. `model` is empty, and its windows are `build.shortened`.

    An UnsupportedError says why it can't see, as the rest of a sentence that begins "because".
    """
    processor, called = Processor(vision.source), set[str]()
    settings = processor.settings(model_config.mm_processor_kwargs)
    vision = vision._replace(door=door.find(model))
    if not vision.door:
        raise UnsupportedError("its language model is no part of its own")
    outer = dict(_outside(model, vision.door))
    for name, module in outer.items():
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    _skip_repeats(outer)
    with StandIn(model):
        images = [
            Media("image", Image.fromarray(_noise(*own)), settings["image"]) for own in _SIZES
        ]
        vision = vision._replace(markers={"image": _marker(processor, model, images[0])})
        with cost.Peak() as peak:
            rows = Tower(model, vision, processor).look(images[0])
        vision = vision._replace(depth=len(rows) - 1)
        vision = vision._replace(blocks=_compare(model, vision, processor, images))
        if "video" in settings:
            video = Media("video", _noise(_FRAMES, *_SIZES[1]), settings["video"])
            vision = _with_video(model, vision, processor, [images[1], video])
    reached = {name for name in outer if any(f"{own}.".startswith(f"{name}.") for own in called)}
    towers = tuple(
        name for name in outer if name in reached and name.rpartition(".")[0] not in outer
    )
    template = processor.hf.chat_template
    return _keeping(model, vision._replace(towers=towers))._replace(
        cost=cost.of(vision, processor, settings["image"], peak.most, rows, model_config),
        template=template.get("default") if isinstance(template, dict) else template,
        ceilings=processor.ceilings(settings["image"]),
    )


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), dtype=np.uint8)


def _outside(model: Any, language_model: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules that neither hold the language model or its head, nor are within them."""
    for name, module in model.named_modules():
        around = not name or f"{language_model}.".startswith(f"{name}.")
        within = name.startswith(f"{language_model}.") or module is model.get_output_embeddings()
        if not (around or within):
            yield name, module


def _skip_repeats(modules: Mapping[str, nn.Module]) -> None:
    """A tower's attention takes a second even on a stand-in, so only its first layer runs."""
    results: dict[type, int] = {}

    def forward(own: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if kind in results:
            return (hidden, *[None] * (results[kind] - 1)) if results[kind] else hidden
        result = own(*args, **kwargs)
        count = len(result) if isinstance(result, tuple) else 0
        if isinstance(hidden, Tensor) and (result[0] if count else result).shape == hidden.shape:
            results[kind] = count
        return result

    for layer in {own for module in modules.values() for own in tiles.layers_in(module)}:
        layer.forward = partial(forward, layer.forward, type(layer))


def _marker(processor: Processor, model: Any, media: Media) -> Marker:
    why = f"its config and its processor name no token for an {media.modality}"
    for marker in processor.markers(model.config, media.modality):
        try:
            if marker.placeholder in processor.run(marker.text, [media])["input_ids"]:
                return marker
        except Exception as error:  # the processor's code, which may raise anything
            why = f"its processor fails ({brief(error)})"
    raise UnsupportedError(why)


def _with_video(model: Any, vision: Vision, processor: Processor, shown: list[Media]) -> Vision:
    try:
        marker = _marker(processor, model, shown[-1])
        both = vision._replace(markers={**vision.markers, "video": marker})
        if _compare(model, both, processor, shown) == vision.blocks:
            return both
    except Exception as error:
        logger.debug("%s takes no video: %s", vision.architecture, brief(error))
    return vision


def _compare(
    model: Any, vision: Vision, processor: Processor, shown: list[Media]
) -> dict[str, Reach]:
    """Returns the layers in which an image's tokens see each other."""
    text = "One\n" + "".join(vision.markers[own.modality].text for own in shown) + "\nTwo"
    inputs = on_device(processor.run(text, shown), model.get_input_embeddings().weight)
    by_modality = {kind: [own for own in shown if own.modality == kind] for kind in vision.markers}
    ids, seen = Reader(vision, processor, model).read(processor.encode(text), by_modality)
    if ids != inputs["input_ids"][0].tolist():
        raise UnsupportedError(
            "the tokens that its processor gives an image depend on the rest of the prompt"
        )
    entered, positions = model.get_submodule(vision.door), torch.arange(len(ids))
    with old_torch.any_mask_rule():
        theirs = door.arguments_at(entered, lambda: model(**inputs, use_cache=False))
    sights = Sights([Span(0, 0, len(ids), seen, [])])
    with Tower(model, vision, processor).showing(sights, positions):
        step = partial(packed.hidden_states, model, torch.tensor(ids), positions, torch.empty)
        ours = door.arguments_at(entered, step)
    forwards = {type(module).forward for module in entered.modules()}
    read = {name for own in forwards for name in inspect.signature(own).parameters}
    for name, value in theirs.items():  # a tokenizer's results may pass through, and reach nothing
        if name in read and name not in _COMPARED_APART and not _same(ours.get(name), value):
            raise UnsupportedError(
                f"its language model's {name} can't be put together from single images"
            )
    own, wanted = ours["position_ids"], theirs.get("position_ids")
    wanted = positions[None] if wanted is None else wanted[-len(own) :]  # text's own may come first
    if not _same(own, wanted):
        raise UnsupportedError("it gives an image's tokens positions in a way of its own")
    return _reaches(theirs.get("attention_mask"), seen, len(ids), vision, entered.config)


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, (list, tuple)):
        return len(ours or ()) == len(theirs) and all(map(_same, ours or (), theirs))
    if not isinstance(theirs, Tensor):
        return True
    return isinstance(ours, Tensor) and alike(ours.double(), theirs.double())


def _reaches(masks: Any, seen: Seen, length: int, vision: Vision, config: Any) -> dict[str, Reach]:
    if masks is None or (isinstance(masks, Tensor) and masks.dim() == 2):
        return {}  # the language model makes its own, as for text
    found, kinds = {}, getattr(config, "layer_types", None)
    runs = [run for item in seen.items for run in runs_of(item.places)]
    by_mask: dict[int, Reach | None] = {}
    for layer in vision.plan.layers:
        index = int(re.findall(r"\.(\d+)\b", layer.owner)[0])
        mask = masks[kinds[index] if kinds else "full_attention"] if type(masks) is dict else masks
        if id(mask) not in by_mask:
            by_mask[id(mask)] = _reach_of(mask, runs, length)
        if reach := by_mask[id(mask)]:
            if layer.soft_cap or layer.sinks:
                raise UnsupportedError(
                    "an image's tokens see each other, in layers with a soft cap or sinks"
                )
            found[layer.owner] = reach
    return found


def _reach_of(mask: Any, runs: list[tuple[int, int]], length: int) -> Reach | None:
    keys, zero = torch.arange(length), torch.tensor(0)
    queries = keys[:, None]
    allowed = mask.rule(zero, zero, queries, keys) if hasattr(mask, "rule") else mask[0, 0] == 0
    window = int(allowed[-1].sum())  # the last token is text
    causal = (keys <= queries) & (keys > queries - window)
    if torch.equal(allowed, causal):
        return None
    reach: Reach
    for reach in ("whole", "windowed"):
        own = causal.clone()
        for start, stop in runs:
            own[start:stop] = blocks.visible(keys[start:stop], keys, (start, stop), window, reach)
        if torch.equal(allowed, own):
            return reach
    raise UnsupportedError(
        "its mask for a prompt with images is neither causal nor open within each image"
    )


def _keeping(model: Any, vision: Vision) -> Vision:
    """Text alone would leave the towers out. They stay whole, as transformers builds them."""
    own = {
        pattern_of(name)
        for tower in vision.towers
        for name, _ in model.get_submodule(tower).named_modules(prefix=tower)
    }
    parts = vision.plan.parts
    parts = parts._replace(kept=parts.kept | own, unused=parts.unused - own)
    return vision._replace(plan=vision.plan._replace(parts=parts))
