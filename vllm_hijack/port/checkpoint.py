"""A checkpoint's config and the names of its tensors, read without torch."""

from __future__ import annotations

import json
import os
import pickletools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_hijack.checkpoint.formats import in_older_format
from vllm_hijack.core.errors import HijackError, shorten

MAX_CONFIG_BYTES, MAX_INDEX_BYTES, MAX_NESTING = 1 << 20, 64 << 20, 32
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PARAMETER = re.compile(r"[\w.]+\.(weight|bias)")
_DAMAGE = (AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    settings: dict[str, Any]
    architecture: str
    tensors: set[str]
    weight_bytes: int


def open_checkpoint(model: str, revision: str | None) -> Checkpoint:
    local = os.path.isdir(model)
    folder = Path(model) if local else _downloaded(model, revision, ["*.json", "*.py"])
    settings = _json(folder / "config.json", MAX_CONFIG_BYTES)
    for name in _WEIGHTS:
        if not (local or _weights(folder)):  # an index has the names; one file has only itself
            _downloaded(model, revision, [name])
    if not (found := _weights(folder)):
        raise HijackError(
            f"{model} has no {' or '.join(_WEIGHTS)}, and no index of shards. Give a whole "
            "checkpoint."
        )
    try:
        settings = in_older_format(settings)
    except (ArithmeticError, AttributeError, TypeError) as error:
        raise HijackError(
            f"The rope settings of {model} are malformed: {error}. Fix its config.json."
        ) from None
    return Checkpoint(folder, settings, _architecture(model, settings), *_tensors(found))


def _downloaded(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's client has many kinds, and may itself be absent
        raise HijackError(
            f"{model} is no folder, and can't be fetched from the Hub: {type(error).__name__}: "
            f"{str(error).strip()[:200]}. Check its spelling, or download it and give the folder."
        ) from None


def _json(path: Path, limit: int, raw: bytes | None = None) -> dict[str, Any]:
    if not path.is_file():
        raise HijackError(f"{path} is missing. Give the folder of a transformers checkpoint.")
    try:
        if (path.stat().st_size if raw is None else len(raw)) > limit:
            raise ValueError(f"it is over {limit >> 20} MiB")
        data = json.loads(path.read_bytes() if raw is None else raw)
        if not isinstance(data, dict) or _is_deeper(data, MAX_NESTING):
            raise ValueError(f"it must be one object, at most {MAX_NESTING} levels deep")
    except (OSError, RecursionError, ValueError) as error:
        raise HijackError(
            f"{path} can't be read as JSON: {error}. Fix or download it again."
        ) from None
    return data


def _is_deeper(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in items)


def _architecture(model: str, settings: dict[str, Any]) -> str:
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name)):
        raise HijackError(
            f"The architectures of {model} must begin with a class's name, such as "
            f'["LlamaForCausalLM"], not {shorten(names)}. Fix its config.json.'
        )
    return name


def _weights(folder: Path) -> Path | None:
    paths = (folder / f"{name}{ending}" for name in _WEIGHTS for ending in (".index.json", ""))
    return next((path for path in paths if path.is_file()), None)


def _tensors(path: Path) -> tuple[set[str], int]:
    try:
        if path.suffix == ".json":
            index = _json(path, MAX_INDEX_BYTES)
            size = int(index.get("metadata", {}).get("total_size", 0))
            return set(index["weight_map"].keys()), size
        if path.suffix == ".bin":  # its pickle is only listed, never loaded
            with zipfile.ZipFile(path) as archive:
                name = next(own for own in archive.namelist() if own.endswith("/data.pkl"))
                listed = pickletools.genops(archive.open(name).read(MAX_INDEX_BYTES))
            texts = (text for _, text, _ in listed if isinstance(text, str))
            return set(filter(_PARAMETER.fullmatch, texts)), path.stat().st_size
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = _json(path, MAX_INDEX_BYTES, file.read(min(size, MAX_INDEX_BYTES + 1)))
        return set(header) - {"__metadata__"}, path.stat().st_size
    except (*_DAMAGE, OSError, StopIteration, zipfile.BadZipFile) as error:
        raise HijackError(f"{path} is damaged ({error!r:.100}). Download it again.") from None
