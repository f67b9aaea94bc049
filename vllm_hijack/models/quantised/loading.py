"""The steps around a class's own `load_weights`, for a model that is quantised."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import torch
from torch import Tensor, nn

from vllm_hijack.checkpoint import files
from vllm_hijack.checkpoint.quantised import formats
from vllm_hijack.compat.layers import set_method
from vllm_hijack.core.facts import facts_of
from vllm_hijack.core.log import logger
from vllm_hijack.models.quantised import BUILDING
from vllm_hijack.models.quantised.awaited import Awaited
from vllm_hijack.models.weights import Weights
from vllm_hijack.runtime import quantised
from vllm_hijack.runtime.quantised import methods

from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

# Small layers on which much depends, and those that only pictures pass.
_KEPT_AT_LOAD = re.compile(
    r"(^|\.)(gate|shared_expert_gate|router|lm_head)\.|vision|visual|projector"
)
_METHODS = {
    LinearBase: methods.LinearMethod,
    VocabParallelEmbedding: methods.EmbeddingMethod,
    FusedMoE: methods.ExpertsMethod,
}


def create_weights(original: Any, self: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not BUILDING.get():
        return original(self, layer, *args, **kwargs)
    with torch.device("meta"):
        original(self, layer, *args, **kwargs)
    for name, parameter in list(layer.named_parameters(recurse=False)):
        padded = isinstance(layer, VocabParallelEmbedding)
        setattr(layer, name, Awaited.like(parameter, padded=padded))


def prepare(model: Any, given: Any) -> None:
    """Have the model's next `load_weights` take its checkpoint."""
    config, load, done = given.model_config, model.load_weights, False
    scheme = facts_of(config).scheme
    assert scheme is not None
    lora = given.lora_config
    for name, layer in model.named_modules():
        is_table = isinstance(layer, VocabParallelEmbedding)
        for own in _awaited(layer):
            own.arrivals.stays_plain |= is_table and bool(lora)  # which extends it
            if scheme.at_load and not (is_table or _KEPT_AT_LOAD.search(f"{name}.")):
                own.arrivals.rounding = scheme.method

    def load_weights(weights: Weights) -> Any:
        nonlocal done
        first, done = not done, True
        if not first:
            return load(weights)
        if not (scheme.at_load or scheme.method == "gguf"):
            paths, safe = files.weight_files(config, given.load_config)
            names = [name for path in paths for name, _, _ in files.entries(path, safe)]
            weights = formats.joined(weights, names, scheme)
        result = load(weights)
        _finish(model, config)
        return result

    model.load_weights = load_weights


def _awaited(layer: nn.Module) -> list[Awaited]:
    return [own for own in layer.parameters(recurse=False) if isinstance(own, Awaited)]


def _finish(model: nn.Module, config: Any) -> None:
    for layer in model.modules():
        for awaited in _awaited(layer):
            awaited.arrivals.finish()
        packed = [own for own in layer.parameters(recurse=False) if quantised.matrices_of(own)]
        for own in packed:
            vars(own).pop("weight_loader", None)  # so that an update is refused
            own.data.fill_(torch.nan)  # an embedding's loader has zeroed its padding
            if own.dim() > 2:  # the host has to learn which experts have tokens
                config.enforce_eager = True
        for kind, method in _METHODS.items():
            if packed and isinstance(layer, kind):
                set_method(layer, method())
    held = [own for own in model.parameters() if quantised.matrices_of(own)]
    count, whole = (sum(map(Tensor.numel, own)) for own in (held, model.parameters()))
    size = sum(map(quantised.bytes_of, model.parameters())) / 2**20
    logger.info(
        "%.0f%% of the weights are quantised, and all take %.0f MiB", 100 * count / whole, size
    )
    # Unpacking leaves holes in the heap, which glibc would keep.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
