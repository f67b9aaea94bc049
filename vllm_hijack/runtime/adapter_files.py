"""What an adapter's files hold, read once for as long as they don't change."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from vllm_hijack import layer
from vllm_hijack.core import settings
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.runtime import adapter_folders, adapters

Shape = tuple[int, ...]
_CONFIG, _WEIGHTS, _NEW_TOKENS = "adapter_config.json", "adapter_model", "new_embeddings"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WHOLE = re.compile(r"(.+?)(?:\.base_layer)?\.weight")


@dataclass(frozen=True)
class Factor:
    key: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Adapter:
    folder: Path
    #: Differs between folders, and once a file in one is rewritten.
    identity: tuple[Any, ...]
    config: dict[str, Any]
    weights: Path
    #: By module, its "A" and its "B".
    factors: dict[str, dict[str, Factor]]
    #: By module, the key of a copy of its own weight. PEFT saves those of the embeddings.
    copies: dict[str, str]
    #: vLLM's own file of embeddings for added tokens, and the shapes in it.
    new_tokens_file: Path | None
    new_tokens: dict[str, Shape]

    @property
    def added_tokens(self) -> int:
        """How many ids past the model's vocabulary a prompt may hold."""
        embeds = any(f.key.endswith("_A") for pair in self.factors.values() for f in pair.values())
        return self.new_tokens.get("input_embeddings", (0,))[0] if embeds else 0

    def refusal(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"The adapter {self.folder} {problem}")


def read(path: str) -> Adapter:
    """Raises UnsupportedError if the adapter is damaged, or disagrees with its own config."""
    folder = adapter_folders.find(path)
    weights, new_tokens = _tensor_file(folder, _WEIGHTS), _tensor_file(folder, _NEW_TOKENS)
    if not (weights and (folder / _CONFIG).is_file()):
        missing = _CONFIG if weights else f"{_WEIGHTS}.safetensors"
        raise UnsupportedError(
            f"The adapter {folder} has no {missing}. Give a folder that PEFT's save_pretrained "
            "wrote."
        )
    stats = [file.stat() for file in (folder / _CONFIG, weights, new_tokens) if file]
    identity = folder.resolve(), *((stat.st_size, stat.st_mtime_ns) for stat in stats)
    return _read(folder, weights, new_tokens, identity)


def _tensor_file(folder: Path, stem: str) -> Path | None:
    files = (folder / f"{stem}.{kind}" for kind in ("safetensors", "bin"))
    file = next(filter(Path.is_file, files), None)
    if file and file.suffix == ".bin" and _guards_pickles() and settings.is_on(settings.STRICT):
        raise UnsupportedError(
            f"{file} is pickled, and {settings.STRICT} allows only safetensors. Convert it."
        )
    return file


def _guards_pickles() -> bool:
    return layer.on("serving.pickled_adapters")


@lru_cache(maxsize=1024)
def _read(folder: Path, weights: Path, new: Path | None, identity: tuple[Any, ...]) -> Adapter:
    config, new_tokens = adapters.read_config(folder), _shapes(new) if new else {}
    adapter = Adapter(folder, identity, config, weights, {}, {}, new, new_tokens)
    for key, shape in _shapes(weights).items():
        name = key.removeprefix(_PREFIX)
        if len(shape) == 2 and (found := _FACTOR.fullmatch(name)):
            adapter.factors.setdefault(found[1], {})[found[2] or found[3]] = Factor(key, shape)
        elif len(shape) == 2 and ".lora_" not in name and (found := _WHOLE.fullmatch(name)):
            adapter.copies[found[1]] = key
        else:
            raise adapter.refusal(
                f"holds the tensor {key}, which is no lora_A or lora_B matrix. Merge the adapter "
                "into the model with PEFT's merge_and_unload, and serve that."
            )
    for problem in _disagreements(adapter):
        raise adapter.refusal(f"{problem} Save it again with PEFT's save_pretrained.")
    return adapter


def _disagreements(adapter: Adapter) -> Iterator[str]:
    if not adapter.factors:
        yield f"has no lora_A or lora_B tensor in {adapter.weights.name}."
    for module, pair in adapter.factors.items():
        for side in {"A", "B"} - pair.keys():
            yield f"lacks the lora_{side} tensor of {module}."
        said, a, b = adapters.rank_of(adapter.config, module), pair["A"].shape, pair["B"].shape
        if not a[0] == b[1] == said:
            key = "r" if said == adapter.config["r"] else "rank_pattern"
            yield (
                f"has {key}={said} in {_CONFIG}, but the tensors of {module} have rank "
                f"{b[1] if a[0] == said else a[0]}."
            )
    if any(len(shape) != 2 for shape in adapter.new_tokens.values()):
        yield f"holds a tensor in {_NEW_TOKENS} that is not a matrix."


def _shapes(file: Path) -> dict[str, Shape]:
    from safetensors import safe_open

    try:
        if file.suffix == ".bin":
            return {key: tuple(tensor.shape) for key, tensor in load(file, "meta").items()}
        with safe_open(file, "pt") as tensors:
            keys = tensors.keys()
            return {key: tuple(tensors.get_slice(key).get_shape()) for key in keys}
    except Exception as error:  # a damaged pickle raises anything
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UnsupportedError(
            f"{file} can't be read ({reason}). If it was cut short, copy or save it again."
        ) from error


def load(file: Path, device: str = "cpu") -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    if file.suffix == ".bin":
        return torch.load(file, map_location=device, weights_only=_guards_pickles())
    return load_file(file)


@contextmanager
def for_vllm(adapter: Adapter, names: Mapping[str, str], request: Any) -> Iterator[Any]:
    """A request for the adapter in the one form that vLLM reads, with its modules under `names`."""
    from safetensors.torch import save_file

    keys = {
        factor.key: _PREFIX + name + factor.key.removeprefix(_PREFIX).removeprefix(module)
        for module, name in names.items()
        for factor in adapter.factors[module].values()
    }
    same = len(names) == len(adapter.factors) and all(old == new for old, new in keys.items())
    plain = adapter.weights.suffix != ".bin" and not adapter.copies
    request = copy.copy(request)
    # vLLM reads the config in the locale's encoding, and takes no byte order mark.
    if same and plain and (adapter.folder / _CONFIG).read_bytes().isascii():
        request.lora_path = str(adapter.folder)
        yield request
        return
    alphas = {re.escape(new): adapters.alpha_of(adapter.config, old) for old, new in names.items()}
    by_module = {key: own for key, own in alphas.items() if own != adapter.config["lora_alpha"]}
    tensors = load(adapter.weights)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CONFIG).write_text(json.dumps({**adapter.config, "alpha_pattern": by_module}))
        kept = {new: tensors[old].contiguous().clone() for old, new in keys.items()}
        save_file(kept, Path(folder, f"{_WEIGHTS}.safetensors"))
        if adapter.new_tokens_file:
            Path(folder, adapter.new_tokens_file.name).symlink_to(adapter.new_tokens_file)
        request.lora_path = folder
        yield request
