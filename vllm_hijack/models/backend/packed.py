"""Run a Hugging Face model on a step's tokens, packed in one row, with attention of our own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable

import torch
from transformers import AttentionInterface

from vllm_hijack.models.backend.build import call

#: The attention implementation to build such a model with.
NAME = "vllm_hijack"

#: Takes the interface's arguments, and returns `[1, tokens, heads, value_size]`.
Attend = Callable[..., torch.Tensor]

# Not a keyword argument, because not every forward hands those down to its layers.
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    previous = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(previous)


def _attention(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    return _attend.get()(*args, **kwargs), None


AttentionInterface.register(NAME, _attention)


class Stop(Exception):
    """Ends a forward with its hidden states: at the head, or at the next pipeline stage's layer."""


def _stop(head: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    raise Stop(inputs[0])


def hidden_states(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend
) -> torch.Tensor:
    """What the model gives its head, as `[tokens, hidden_size]`."""
    head = model.get_output_embeddings()
    # A model that is given a mask of four dimensions builds none. This one takes no memory.
    mask = model.get_input_embeddings().weight.new_zeros(()).expand(1, 1, len(tokens), len(tokens))
    try:
        with attending(attend), head.register_forward_pre_hook(_stop):
            call(
                model,
                tokens[None],
                position_ids=positions[None],
                cache_position=positions,
                attention_mask=mask,
                use_cache=False,
            )
    except Stop as stopped:
        return stopped.args[0].squeeze(0)
    raise RuntimeError("the forward never calls its output embeddings")


def finish_logits(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    """What the model does to its head's output."""
    if cap:
        return torch.tanh(logits * (scale / cap)) * cap
    return logits if scale == 1 else logits * scale
