"""Use a checkpoint's own head, where its config says that the embedding serves as one."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
from safetensors import safe_open

from vllm_hijack.checkpoint.tensors import HEAD
from vllm_hijack.core.log import logger

from vllm.config import LoadConfig, LoadFormat
from vllm.model_executor.model_loader.loader import DefaultModelLoader

# The formats that read a checkpoint's own files, and the format that finds those files.
_FORMATS = {
    LoadFormat.AUTO: LoadFormat.AUTO,
    LoadFormat.BITSANDBYTES: LoadFormat.AUTO,
    LoadFormat.NPCACHE: LoadFormat.NPCACHE,
    LoadFormat.PT: LoadFormat.PT,
    LoadFormat.SAFETENSORS: LoadFormat.SAFETENSORS,
}

Entry = tuple[str, list[int], Callable[[], torch.Tensor]]


def untie_if_different(model_config: Any, load_config: Any) -> None:
    """Before the model is built, untie its config if the checkpoint's head is no mere copy."""
    text = model_config.hf_text_config
    if not getattr(text, "tie_word_embeddings", False) or load_config.load_format not in _FORMATS:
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


def weight_files(model_config: Any, load_config: Any) -> tuple[list[str], bool]:
    """The checkpoint's files, downloaded if need be, and whether they are safetensors."""
    finder = DefaultModelLoader(
        LoadConfig(
            load_format=_FORMATS[load_config.load_format],
            download_dir=load_config.download_dir,
            ignore_patterns=load_config.ignore_patterns,
        )
    )
    return finder._prepare_weights(model_config.model, model_config.revision, True)[1:]


def entries(file: str, safe: bool) -> list[Entry]:
    """Each tensor's name and shape, and a function that reads it."""
    return list((_of_safetensors if safe else _of_pickle)(file))


def _of_safetensors(file: str) -> Iterator[Entry]:
    def read(name: str) -> torch.Tensor:
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(name)

    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118, since it is no dict
            yield name, tensors.get_slice(name).get_shape(), partial(read, name)


def _of_pickle(file: str) -> Iterator[Entry]:
    def state() -> dict[str, torch.Tensor]:
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))

    for name, tensor in state().items():
        yield name, list(tensor.shape), partial(lambda name: state()[name], name)


def same(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Equal once loaded. In pieces, since a cast of the whole would be the largest tensor yet."""
    pieces = zip(*(torch.atleast_1d(whole).split(1024) for whole in (first, second)))
    return all(torch.equal(one.to(dtype), other.to(one.device, dtype)) for one, other in pieces)
