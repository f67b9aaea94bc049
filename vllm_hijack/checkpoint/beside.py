"""The small files that a checkpoint may have beside its config, in a folder or on a hub."""

from __future__ import annotations

import os
from typing import Any

from transformers.utils import cached_file

from vllm_hijack.checkpoint.text import read_json
from vllm_hijack.core.facts import facts_of


def source_of(model: Any) -> str:
    read_from = model.hf_config.name_or_path  # for ModelScope, a folder
    return read_from if os.path.isdir(read_from) else model.model


def find(model: Any, name: str) -> str | None:
    """The path of one of the checkpoint's files, if it has that file."""
    where = {"revision": model.revision, "cache_dir": facts_of(model).download_dir}
    try:
        return cached_file(source_of(model), name, **where)
    except (OSError, ValueError):
        return None


def optional(model: Any, name: str) -> dict[str, Any]:
    return read_json(file) if (file := find(model, name)) else {}


def tensor_names(model: Any) -> list[str]:
    """As far as they are known before the weights are downloaded."""
    from vllm_hijack.checkpoint import files

    single = os.path.join(source_of(model), "model.safetensors")
    if os.path.isfile(single):
        return [name for name, _, _ in files.entries(single, safe=True)]
    return list(optional(model, "model.safetensors.index.json").get("weight_map", ()))
