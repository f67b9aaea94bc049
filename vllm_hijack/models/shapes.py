"""Refuse a tensor of another shape than the config gives it, however a class loads its weights.

vLLM's layers take their rank's slice of a tensor, and so never see that it was too large.
"""

from __future__ import annotations

import inspect
import math
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from vllm_hijack.checkpoint.tensors import Check
from vllm_hijack.core.errors import HijackError
from vllm_hijack.models.weights import Weights

from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

# The matrices themselves. Each quantiser has its own rules for splitting scales between ranks.
_MATRIX = re.compile(r"q?weight|weight_packed|bias|codes|B|B_24")
_EXPERTS = re.compile(r"(?P<both>ws|w13_(q?weight|weight_packed))|w2s|w2_(q?weight|weight_packed)")
# GGUF's parameters take any shape, and the loader of bitsandbytes has split its tensors already.
_OWN_LAYOUT = ("is_gguf_weight", "use_bitsandbytes_4bit", "use_bitsandbytes_8bit")
#: By the part of the config that counts them, the layers in a multimodal checkpoint.
_LAYERS = {
    "text_config": re.compile(r"^(?:language_model\.)?model\.layers\.(\d+)\."),
    "vision_config": re.compile(r"\bvision_model\.encoder\.layers\.(\d+)\."),
}
# What torch and vLLM's classes raise for a shape.
MISFITS = (AssertionError, RuntimeError, IndexError, ValueError)


def check_first_load(model: Any, model_config: Any) -> None:
    """Later calls are a trainer's, which `updates` checks."""
    load, done = model.load_weights, False

    def checked(weights: Weights) -> Any:
        nonlocal done
        first, done = not done, True
        return _Load(model, model_config).run(load, weights) if first else load(weights)

    model.load_weights = checked


class _Load:
    def __init__(self, model: Any, model_config: Any) -> None:
        self.model, self.check = model, Check(type(model).__name__)
        self.parameters = dict(model.named_parameters())
        self.multimodal = model_config.hf_config if model_config.is_multimodal_model else None
        #: By address, since some classes take every tensor before they load the first.
        self.seen: dict[int, tuple[str, weakref.ref[torch.Tensor]]] = {}
        #: The name and shape of the tensor that the class took last, until it asks for another.
        self.current: tuple[str, list[int]] | None = None

    def run(self, load: Any, weights: Weights) -> Any:
        with ExitStack() as stack:
            for name, parameter in self.parameters.items():
                if hasattr(parameter, "weight_loader"):
                    stack.enter_context(_through(parameter, partial(self._fill, name)))
            try:
                return load(self._watch(weights))
            except (HijackError, torch.cuda.OutOfMemoryError):
                raise
            except (KeyError, *MISFITS) as error:
                if self.current:
                    self._blame(*self.current, error)
                raise

    def _watch(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            if self.multimodal and _past_the_last_layer(name, self.multimodal):
                self.check.spare.append(name)
                self.check.finish()
            self.seen[tensor.data_ptr()] = name, weakref.ref(tensor)
            self.current = name, list(tensor.shape)
            yield name, tensor
            self.current = None

    def _blame(self, name: str, shape: list[int], error: Exception) -> None:
        """For an error in the class's own code, or in a parameter that has no loader."""
        if isinstance(error, KeyError) or "no module or parameter named" in str(error):
            self.check.spare.append(name)
        else:
            # Some checkpoints leave out the first part of the name.
            own = next(
                (p for n, p in self.parameters.items() if f".{n}".endswith(f".{name}")), None
            )
            whole = own is not None and not hasattr(own, "weight_loader")
            self._misfit(name, shape, own.shape if own is not None and whole else None, error)
        self.check.finish()

    def _fill(self, name: str, loader: Any, parameter: Any, tensor: Any, *a: Any, **k: Any) -> Any:
        owner, _, leaf = name.rpartition(".")
        part = a[0] if a else k.get("loaded_shard_id")
        wanted = stored_shape(self.model.get_submodule(owner), leaf, parameter, loader, part)
        if wanted and tensor.numel() > math.prod(wanted):
            self._misfit(self._name_of(tensor) or name, tensor.shape, wanted)
            self.check.finish()
        try:
            return loader(parameter, tensor, *a, **k)
        except (HijackError, torch.cuda.OutOfMemoryError):
            raise
        except MISFITS as error:
            self._misfit(self._name_of(tensor) or name, tensor.shape, wanted, error)
            self.check.finish()

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        name, stored = self.seen.get(tensor.data_ptr(), ("", lambda: None))
        if stored() is not None:
            return name
        return self.current[0] if self.current else None  # the class made this one from it

    def _misfit(self, name: str, found: Any, wanted: Any, error: Exception | None = None) -> None:
        if self.check.shape_fits(name, found, wanted):
            self.check.others.append(f"{name}, of shape {list(found)}, gives {error!r}")


def _past_the_last_layer(name: str, config: Any) -> bool:
    """Multimodal classes drop an image encoder's last layers on purpose, and these with them."""
    for key, pattern in _LAYERS.items():
        part: Any = getattr(config, key, config if key == "text_config" else None)
        if (layer := pattern.search(name)) and hasattr(part, "num_hidden_layers"):
            return int(layer[1]) >= part.num_hidden_layers
    return False


def loader_key(parameter: Any) -> str:
    """Where the parameter keeps its loader. vLLM's own classes of parameter have a property."""
    return "_weight_loader" if "_weight_loader" in vars(parameter) else "weight_loader"


@contextmanager
def _through(parameter: Any, fill: Any) -> Iterator[None]:
    """For the while, have `fill` stand around the parameter's loader."""
    key = loader_key(parameter)
    if key not in vars(parameter):  # a method of the parameter's class
        yield
        return
    loader = vars(parameter)[key]
    vars(parameter)[key] = partial(fill, loader)
    try:
        yield
    finally:
        vars(parameter)[key] = loader


def stored_shape(layer: Any, leaf: str, parameter: Any, loader: Any, part: Any) -> list[int] | None:
    """The shape of the whole tensor for this part of a parameter, if that can be known."""
    if is_lazy(parameter) or any(getattr(parameter, flag, False) for flag in _OWN_LAYOUT):
        return None
    shape = list(parameter.shape)
    if (experts := _EXPERTS.fullmatch(leaf)) and len(shape) == 3:
        if "expert_id" not in inspect.signature(loader).parameters or not hasattr(layer, "tp_size"):
            return None
        return _of_one_expert(shape[1:], bool(experts["both"]), layer, parameter)
    # A loader that is not the layer's own may quantise the tensor as it loads it.
    if not _MATRIX.fullmatch(leaf) or getattr(loader, "__self__", None) is not layer:
        return None
    rows, columns = (getattr(parameter, key, None) for key in ("output_dim", "input_dim"))
    if isinstance(layer, VocabParallelEmbedding) and rows is not None:
        axis, whole, own = rows, layer.org_vocab_size, layer.num_embeddings_per_partition
    elif isinstance(layer, linear.ColumnParallelLinear) and rows is not None:
        axis, whole, own = rows, _outputs(layer, part), layer.output_size_per_partition
    elif isinstance(layer, linear.RowParallelLinear) and columns is not None:
        axis, whole, own = columns, layer.input_size, layer.input_size_per_partition
    else:
        return shape if type(layer) is linear.ReplicatedLinear else None
    if not whole or not own:
        return None
    shape[axis] = shape[axis] * whole // own  # in proportion, since quantisers pack several in one
    return shape


def _outputs(layer: Any, part: Any) -> int | None:
    if isinstance(layer, linear.QKVParallelLinear):  # its own sizes count each copy of a head
        heads = {"q": layer.total_num_heads, **dict.fromkeys("kv", layer.total_num_kv_heads)}
        sizes = {key: count * layer.head_size for key, count in heads.items()}
    else:
        sizes = dict(enumerate(getattr(layer, "output_sizes", [layer.output_size])))
    return sum(sizes.values()) if part is None else sizes.get(part)


def _of_one_expert(shape: list[int], both: bool, layer: Any, parameter: Any) -> list[int]:
    """`both` says that the parameter holds the gate and the up projection side by side."""
    axis = int(both == getattr(parameter, "is_transposed", False))
    shape[axis] = shape[axis] * layer.tp_size // (2 if both else 1)
    return shape
