"""Stream a checkpoint's tensors into a Hugging Face model, one at a time."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor, nn

from vllm_hijack.checkpoint.heads import same
from vllm_hijack.checkpoint.tensors import Check
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.log import logger
from vllm_hijack.layer import active_profile
from vllm_hijack.models.backend.build import fill
from vllm_hijack.models.backend.names import Names
from vllm_hijack.models.backend.stages import Absent
from vllm_hijack.models.experts import PARTS, FusedExperts
from vllm_hijack.models.unfilled import Marks
from vllm_hijack.models.weights import Weights

from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

# For an 8-bit cache, which does without them.
_CACHE_SCALE = re.compile(r"\.((k|v|kv)_scale|(k|v)_proj\.output_scale)$")


def widen(model: Any) -> None:
    """Give an empty model's tensors the dtypes that transformers loads them in."""
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if active_profile().supports(Capability.WIDENED_LINEAR):
        wide.update(_casting_convolutions(model))
    if torch.get_default_dtype() == torch.float16:
        wide.update(model._keep_in_fp32_modules or ())

    def is_wide(name: str) -> bool:
        return any(f".{own}." in f".{name}." for own in wide)

    fill(model, lambda name, like: like.float() if is_wide(name) else like)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and is_wide(name):
            buffer.data = buffer.float()


def _casting_convolutions(model: Any) -> Iterator[str]:
    """Those whose input is cast to their weights' dtype. In 16 bits they are slow on the host."""
    for name, module in model.named_modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "causal_conv1d_forward" in code.co_names:
            children = module.named_children()
            yield from (f"{name}.{key}" for key, own in children if type(own) is nn.Conv1d)


def allocate(model: Any) -> None:
    """Give uninitialised memory, on the default device, to each parameter that has none."""
    fill(model, lambda _, own: torch.empty(own.shape, dtype=own.dtype) if own.is_meta else own)


def _is_quantised(module: nn.Module) -> bool:
    return (
        isinstance(module, LinearBase) and type(module.quant_method) is not UnquantizedLinearMethod
    )


class Loader:
    def __init__(self, model: Any, names: Names) -> None:
        self._model, self.names = model, names
        #: The shape of each tensor that an unquantised model takes, as all ranks are given it.
        self.shapes = {
            name: tensor.shape
            for own in names.whole.items()
            for name, tensor in names.unstacked(*own)
        }
        absent = (name for name, own in model.named_modules() if isinstance(own, Absent))
        self._absent = tuple(f"{name}." for name in absent)
        #: For whatever remembers results of the weights.
        self.on_write: Callable[[], None] = lambda: None

    def is_absent(self, name: str) -> bool:
        """Whether the tensor belongs to a module that this worker never runs."""
        return name.startswith(self._absent)

    def is_computed(self, name: str) -> bool:
        """Whether it is a buffer that the model makes for itself."""
        owner, leaf = self._place_of(name)
        return owner is not None and leaf in owner._non_persistent_buffers_set

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Fill every parameter, or raise UnsupportedError naming what is missing or left over."""
        check, written, filled = Check(type(self._model).__name__), set(), set[Tensor]()
        # Only their methods know which parameters of quantised layers need a tensor.
        marks = Marks(self._model) if any(map(_is_quantised, self._model.modules())) else None
        for saved, name, tensor in self.names.converted(weights):
            if self.is_absent(name):
                continue
            self._unquantise(name, tensor)
            if (target := self.target_of(name)) is None:
                known = self.is_computed(name) or _CACHE_SCALE.search(name)
                if not (known or self.names.is_ignored(saved, name)):
                    check.unread(saved, tensor)
                continue
            written.add(name)
            if not check.shape_fits(name, tensor.shape, self.shapes.get(name)):
                continue
            if target in filled and name in self.names.whole:
                self._untie(name, tensor)
            else:
                self._write_checked(name, tensor, check)
            filled.add(target)
        check.missing = [*{*self._unfilled(written, filled), *(marks.unfilled() if marks else ())}]
        check.finish()

    def target_of(self, name: str) -> Tensor | None:
        """The parameter or the buffer that holds the tensor, or this rank's part of it."""
        owner, leaf = self._place_of(name)
        if owner is None or leaf in owner._non_persistent_buffers_set:
            return None
        if isinstance(owner, FusedExperts):
            is_one_matrix = name in self.shapes and "." in leaf
            return getattr(owner, PARTS[leaf.split(".")[1]][1]) if is_one_matrix else None
        return owner._parameters.get(leaf, owner._buffers.get(leaf))

    def write(self, name: str, tensor: Tensor) -> None:
        self.on_write()
        owner, leaf = self._place_of(name)
        if isinstance(owner, FusedExperts):
            owner.load(leaf, tensor)
        elif loader := getattr(getattr(owner, leaf), "weight_loader", None):
            loader(getattr(owner, leaf), tensor)
        else:
            getattr(owner, leaf).copy_(tensor)

    def _place_of(self, name: str) -> tuple[Any, str]:
        owner, parts = self._model, name.split(".")
        while owner is not None and len(parts) > 1 and not isinstance(owner, FusedExperts):
            owner = owner._modules.get(parts.pop(0))
        return getattr(owner, "base_layer", owner), ".".join(parts)

    def _write_checked(self, name: str, tensor: Tensor, check: Check) -> None:
        try:
            self.write(name, tensor)
        except (AssertionError, RuntimeError) as error:  # only vLLM knows a quantised one's shape
            check.others.append(f"{name}, of shape {list(tensor.shape)}, gives {error!r}")

    def _unquantise(self, name: str, tensor: Tensor) -> None:
        """Quantisers leave some layers out, such as routers, and vLLM's configs don't say which."""
        layer, leaf = self._place_of(name)
        if leaf != "weight" or not isinstance(layer, LinearBase) or leaf in layer._parameters:
            return
        device, bias = next(layer.parameters()).device, layer.bias
        vars(layer).pop("weight", None)
        layer._parameters.clear()
        layer.register_parameter("bias", bias)
        layer.quant_method = UnquantizedLinearMethod()
        sizes = layer.input_size, layer.output_size
        inputs = getattr(layer, "input_size_per_partition", sizes[0])
        outputs = [getattr(layer, "output_size_per_partition", sizes[1])]
        with device:
            layer.quant_method.create_weights(
                layer,
                inputs,
                outputs,
                *sizes,
                layer.params_dtype,
                weight_loader=layer.weight_loader,
            )

    def _untie(self, name: str, tensor: Tensor) -> None:
        """Take a second tensor for a parameter, as a parameter of its own if it differs."""
        owner, leaf = self._place_of(name)
        target, own = getattr(owner, leaf), tensor
        if shard := getattr(owner, "shard_indices", None):
            own = tensor[shard.org_vocab_start_index : shard.org_vocab_end_index]
        if same(target[: len(own)] if shard else target, own, target.dtype):
            return
        logger.warning("%s differs from the tensor that the config ties it to. Using both.", name)
        setattr(owner, leaf, nn.Parameter(torch.empty_like(target), requires_grad=False))
        vars(getattr(owner, leaf)).update(vars(target))
        self.write(name, tensor)

    def _unfilled(self, written: set[str], filled: set[Tensor]) -> Iterator[str]:
        for name in self.shapes:
            target = None if name in written or self.is_absent(name) else self.target_of(name)
            is_tied = target in filled and name in self.names.whole
            if target is None or not target.numel() or is_tied:
                continue
            # A buffer that the model computed needs no tensor. One left at zero was to be learnt.
            if isinstance(target, nn.Parameter) or not target.any():
                yield name
