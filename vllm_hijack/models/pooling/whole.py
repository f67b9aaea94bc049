"""Build one of transformers' classes that reads whole texts, and call it on a batch of them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vllm_hijack.compat.old_torch import any_mask_rule
from vllm_hijack.models.backend.build import build_empty, call


def build(hf_class: type, config: Any) -> Any:
    # Of transformers' attention functions, only the plain one caps scores.
    caps = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model = build_empty(hf_class, config, "eager" if caps else None)
    if "add_pooling_layer" in inspect.signature(hf_class).parameters:
        model.pooler = None  # an embedding never passes it, and many checkpoints lack it
    if hasattr(model.config, "reference_compile"):  # ModernBERT would compile its layers
        model.config.reference_compile = False
    return model


def qwen_reward(name: str, width: int) -> type:
    """Qwen's reward models have a head of two layers, and come with code for transformers 4.4x."""
    from transformers import Qwen2ForTokenClassification

    def init(self: Any, config: Any) -> None:
        Qwen2ForTokenClassification.__init__(self, config)
        size = config.hidden_size
        self.score = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, width))

    members = {"__init__": init, "__module__": Qwen2ForTokenClassification.__module__}
    return type(name, (Qwen2ForTokenClassification,), members)


def longest(model: Any) -> int | None:
    """The tokens that a table of positions has room for. RoBERTa's starts after its padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    return None


@contextmanager
def reading(model: Any, texts: Sequence[Tensor]) -> Iterator[None]:
    """Within this, `read` takes any batch of these texts.

    A decoder classifies the last token that is not padding, and takes no batch without such an id.
    """
    config, text = model.config, model.config.get_text_config()
    own = getattr(text, "pad_token_id", None)
    config.pad_token_id = own
    if own is None or not 0 <= own < text.vocab_size:
        last = torch.stack([ids[-1] for ids in texts]).tolist()
        config.pad_token_id = text.pad_token_id = min(set(range(len(last) + 1)) - set(last))
    try:
        with any_mask_rule():
            yield
    finally:
        config.pad_token_id = text.pad_token_id = own


def read(model: Any, texts: Sequence[Tensor], types: Sequence[Tensor] = ()) -> list[Tensor]:
    """For each text, a row for each token, or the one row of a sequence classifier."""
    lengths = [len(text) for text in texts]
    ids = pad_sequence(list(texts), True, model.config.pad_token_id)
    places = torch.arange(ids.shape[1], device=ids.device)
    given = {"attention_mask": (places < ids.new_tensor(lengths)[:, None]).long()}
    if types:
        given["token_type_ids"] = pad_sequence(list(types), True)
    output = call(model, ids, use_cache=False, **given)
    rows = getattr(output, "logits", None)
    rows = output[0] if rows is None else rows
    return [own[:n] for own, n in zip(rows, lengths)] if rows.dim() == 3 else list(rows[:, None])


def batches(lengths: Sequence[int], most_tokens: int, most_padding: float) -> Iterator[list[int]]:
    """Group texts, by their indices, with those of about their length."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0] if batch else index]
        too_short = lengths[index] < longest * (1 - most_padding)
        if batch and (too_short or longest * (len(batch) + 1) > most_tokens):
            yield batch
            batch = []
        batch.append(index)
    yield batch
