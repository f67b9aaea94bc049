"""Use a checkpoint's own head, where its config says that the embedding serves as one."""

from __future__ import annotations

from typing import Any

import torch

from vllm_hijack.checkpoint.files import FORMATS, entries, weight_files
from vllm_hijack.checkpoint.tensors import HEAD
from vllm_hijack.core.log import logger


def untie_if_different(model_config: Any, load_config: Any) -> None:
    """Before the model is built, untie its config if the checkpoint's head is no mere copy."""
    text = model_config.hf_text_config
    readable = load_config.load_format in FORMATS and load_config.load_format != "mistral"
    if not (readable and getattr(text, "tie_word_embeddings", False)):
        return
    files, safe = weight_files(model_config, load_config)
    stored = [entry for file in files for entry in entries(file, safe)]
    for name, shape, read in stored:
        if not HEAD.search(name):
            continue
        # Embeddings go by many names, but always have the head's shape.
        twins = [other for own, size, other in stored if size == shape and own != name]
        if twins and not any(same(read(), twin(), model_config.dtype) for twin in twins):
            logger.warning(
                "The config of %s says tie_word_embeddings=true, but its %s differs from the "
                "embedding. Using that head.",
                model_config.model,
                name,
            )
            text.tie_word_embeddings = model_config.hf_config.tie_word_embeddings = False
            return


def same(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Equal once loaded. In pieces, since a cast of the whole would be the largest tensor yet."""
    pieces = zip(*(torch.atleast_1d(whole).split(1024) for whole in (first, second)))
    return all(torch.equal(one.to(dtype), other.to(one.device, dtype)) for one, other in pieces)
