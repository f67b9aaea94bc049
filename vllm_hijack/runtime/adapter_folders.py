"""Where an adapter is, and which tokenizer goes with it."""

from __future__ import annotations

import copy
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import UnsupportedError, shorten

_TOKENIZER_FILES = ("tokenizer", "vocab", "tekken", "spiece", "sentencepiece")


def is_local(path: str) -> bool:
    """Otherwise vLLM takes it for the name of a repository on the Hub."""
    return os.path.isabs(path) or path.startswith("~") or os.path.exists(path)


def find(path: str) -> Path:
    """The folder that a request's `lora_path` stands for."""
    path = os.fspath(path)
    folder = os.path.abspath(os.path.expanduser(path)) if is_local(path) else _download(path)
    if not os.path.isdir(folder):
        raise UnsupportedError(
            f"lora_path {shorten(path, 200)} is not a folder. Give one that PEFT's "
            "save_pretrained wrote."
        )
    return Path(folder)


@lru_cache(maxsize=1024)
def _download(name: str) -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name)
    except Exception as error:  # the Hub's errors have no common base
        raise UnsupportedError(
            f"lora_path {shorten(name, 200)} is neither a folder nor a repository that can be "
            f"fetched from the Hub ({type(error).__name__})."
        ) from error


def for_tokenizer(request: Any) -> Any:
    """The request to ask vLLM for a tokenizer with. None gives the base model's."""
    try:
        return request and _for_tokenizer(request, request.lora_int_id, request.lora_path)
    except UnsupportedError:  # it is refused on arrival, unless its weights are still loaded
        return None


@lru_cache(maxsize=4096)  # asked for each token that is detokenized
def _for_tokenizer(request: Any, number: int, path: str) -> Any:
    folder = find(path)
    if not any(file.name.startswith(_TOKENIZER_FILES) for file in folder.glob("*")):
        return None
    own = copy.copy(request)
    # vLLM keeps tokenizers by the id alone, which two adapters may have.
    own.lora_path, own.lora_int_id = str(folder), (number, str(folder))
    return own
