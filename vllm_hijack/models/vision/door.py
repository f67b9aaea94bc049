"""The call by which a multimodal model enters its language model."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

#: transformers' names for rows that are added to the results of the first layers, and for where.
DEEP, DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class Shown(NamedTuple):
    """What a step's images change of the arguments that its tokens alone would give."""

    #: `[tokens]` in rising order, and for them `[1 + depth, tokens, hidden_size]`.
    places: Tensor | None
    rows: Tensor | None
    #: `[axes, tokens]` for the whole step.
    axes: Tensor | None


class _Reached(Exception):
    pass


def find(model: Any) -> str:
    """The name of the innermost model that holds the embedding of tokens."""
    embedding = model.get_input_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and embedding in module.modules()
    ][-1]


def arguments_at(door: Any, run: Callable[[], object]) -> dict[str, Any]:
    """Run until the door is called, and return what it was called with."""

    def stop(module: Any, args: Any, kwargs: Any) -> None:
        raise _Reached(_named(module, args, kwargs))

    try:
        with door.register_forward_pre_hook(stop, with_kwargs=True):
            run()
    except _Reached as reached:
        return reached.args[0]
    raise RuntimeError("the forward never calls its language model")


def showing(door: Any, shown: Shown) -> Any:
    """While this is entered, the door is given these rows and positions."""

    def show(module: Any, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
        given = _named(module, args, kwargs)
        if shown.axes is not None:
            given["position_ids"] = shown.axes[:, None]
        if shown.rows is not None:
            embeds = given["inputs_embeds"]
            first, *deep = shown.rows.to(embeds.dtype)
            given["inputs_embeds"] = embeds.index_copy(1, shown.places, first[None])
            if deep:
                nowhere = embeds.new_zeros(embeds.shape[:2], dtype=torch.bool)
                given.update({DEEP: deep, DEEP_PLACES: nowhere.index_fill(1, shown.places, True)})
        return (), given

    return door.register_forward_pre_hook(show, with_kwargs=True)


def _named(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(module.forward).parameters if args else ()
    return {**dict(zip(names, args)), **kwargs}
