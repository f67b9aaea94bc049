"""Find and open a checkpoint's weights files, and name one that is damaged or missing."""

from __future__ import annotations

import copy
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from vllm_hijack.checkpoint.text import LFS_POINTER, read_json
from vllm_hijack.compat import configs
from vllm_hijack.core.errors import HijackError, UnsupportedError, some

from vllm.config import LoadFormat
from vllm.model_executor.model_loader.loader import DefaultModelLoader

#: The formats that read a checkpoint's own files, and the format that finds those files.
FORMATS = {
    LoadFormat.AUTO: LoadFormat.AUTO,
    LoadFormat.BITSANDBYTES: LoadFormat.AUTO,
    LoadFormat.MISTRAL: LoadFormat.MISTRAL,
    LoadFormat.NPCACHE: LoadFormat.NPCACHE,
    LoadFormat.PT: LoadFormat.PT,
    LoadFormat.SAFETENSORS: LoadFormat.SAFETENSORS,
}
_INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}

Entry = tuple[str, list[int], Callable[[], torch.Tensor]]


def weight_files(model_config: Any, load_config: Any) -> tuple[list[str], bool]:
    """The checkpoint's files, downloaded if need be, and whether they are safetensors."""
    plain = copy.copy(load_config)  # a new one would log its patterns again
    plain.load_format, plain.model_loader_extra_config = FORMATS[plain.load_format], None
    finder = DefaultModelLoader(plain)
    return configs.find_weights(finder, model_config)


def entries(file: str, safe: bool) -> list[Entry]:
    """Each tensor's name and shape, and a function that reads it."""
    try:
        return list((_of_safetensors if safe else _of_pickle)(file))
    except Exception as error:  # each reader has several kinds of its own
        raise UnsupportedError(f"The weights file {file} {fault_of(file, error)}") from None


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


def fault_of(file: str, error: Exception) -> str:
    try:
        with open(file, "rb") as stream:
            start = stream.read(len(LFS_POINTER))
    except OSError as cause:
        return f"can't be opened: {cause.strerror}. Check its permissions, and where it links to."
    if start == LFS_POINTER:
        return "is only a Git LFS pointer. Run `git lfs pull`."
    if not start:
        return "is empty. Download it again."
    if "Unsupported global" in str(error):
        return "holds Python objects, and loading them could run code. Save it as safetensors."
    said = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
    size = os.path.getsize(file)
    return f"({size} bytes) is cut short or damaged: {said}. Download it again."


def check_early(model_config: Any, load_config: Any) -> None:
    """Refuse a damaged file before any worker starts, where that takes only a look at headers."""
    if load_config.load_format in FORMATS and os.path.isdir(model_config.model):
        for file in _found(model_config, load_config):
            if file.endswith(".safetensors"):
                entries(file, safe=True)


@contextmanager
def naming_the_file(model_config: Any, load_config: Any) -> Iterator[None]:
    """If the load fails, look for a file that is the cause.

    A missing shard is not refused beforehand, since this worker may need none of its tensors.
    """
    try:
        yield
    except Exception as error:
        if load_config.load_format not in FORMATS or isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        files = _found(model_config, load_config)
        if not isinstance(error, HijackError):  # such as the refusal to read any pickle
            for file in files:
                entries(file, file.endswith(".safetensors"))
        if absent := _absent(model_config, load_config, files):
            raise UnsupportedError(
                f"{model_config.model} lacks the weights file {some(absent)}. Download it again."
            ) from None
        raise


def _found(model_config: Any, load_config: Any) -> list[str]:
    try:
        return weight_files(model_config, load_config)[0]
    except HijackError:
        raise
    except (RuntimeError, OSError):  # there are none, or the Hub can't be reached
        return []


def _absent(model_config: Any, load_config: Any, files: list[str]) -> list[str]:
    """The files that the checkpoint's index lists, or else the usual one, if they aren't there."""
    model, local = model_config.model, os.path.isdir(model_config.model)
    for suffix, name in _INDEXES.items():
        if files and not files[0].endswith(suffix):
            continue
        where = (load_config.download_dir, model_config.revision)
        index = os.path.join(model, name) if local else try_to_load_from_cache(model, name, *where)
        if isinstance(index, str) and os.path.isfile(index):
            listed = set(read_json(index).get("weight_map", {}).values())
            return sorted(own for own in listed if not (Path(index).parent / own).exists())
    usual = "model.safetensors"
    return [usual] if local and not files and not Path(model, usual).exists() else []
