"""Updates for a class that loads by vLLM's layers: one of vLLM's, a native one or a pack's.

Only the class's own `load_weights` knows where a tensor goes. So a new name is first given to it as
a tensor without values, while each parameter's loader only looks at the shape.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vllm_hijack.checkpoint.tensors import HEAD
from vllm_hijack.compat import configs
from vllm_hijack.models.audit import skippable
from vllm_hijack.models.shapes import MISFITS, stored_shape
from vllm_hijack.models.updates import Misfit
from vllm_hijack.models.updates.parameters import Parameters
from vllm_hijack.models.weights import Weights

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out|output|\w+\.output_layer)\.weight")
# Multimodal classes build their image encoder only as far as the layer whose output they use.
_IMAGE_LAYER = re.compile(r"\w+\.vision_model\.(encoder\.layers\.\d+|post_layernorm)\.")


class ByClass:
    def __init__(self, model: Any, model_config: Any) -> None:
        self._model, self._config, self._load = model, model_config, model.load_weights
        self._parameters = Parameters(model)

    def write(self, weights: Weights) -> Any:
        with self._parameters.listed():
            return self._load(weights)

    def names_for(self, name: str, tensor: Tensor) -> tuple[str, ...]:
        name = self._as_stored(name)
        names = [name]
        if self._tied and (_HEAD.fullmatch(name) or name in self._tied):
            names = self._tied
        if read := tuple(own for own in names if self._is_read(own, tensor)):
            return read
        if self._has_no_use_for(name, tensor):
            return ()
        raise Misfit.of_name()

    def _is_read(self, name: str, tensor: Tensor) -> bool:
        reached: list[torch.Size] = []

        def look(parameter: Tensor, part: Tensor, *args: Any, **kwargs: Any) -> None:
            reached.append(part.shape)
            layer, leaf, loader = loaders[id(parameter)]
            _check(layer, leaf, loader, parameter, part, tensor.shape, args, kwargs)

        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        with _silenced(type(self._model).__module__), self._parameters.loaded_by(look) as loaders:
            try:
                self.write([(name, blank)])
            except NotImplementedError:  # the class copies it with no loader, past its own checks
                return True
            except (KeyError, *MISFITS) as error:
                # A class that reshapes a tensor fails on a wrong one before any loader has it.
                if reached or type(error) is RuntimeError:
                    raise Misfit.of_shape(tensor.shape) from error
        if reached and reached[0] != tensor.shape and sorted(reached[0]) == sorted(tensor.shape):
            # Either the class transposes it, or it views whatever it gets in the right shape.
            try:
                self._is_read(name, blank.new_empty(reached[0]))
            except Misfit:
                return True
            raise Misfit.of_shape(tensor.shape, reached[0])
        return bool(reached)

    def _has_no_use_for(self, name: str, tensor: Tensor) -> bool:
        model, config = self._model, self._config
        if HEAD.search(name) and not _HEAD.fullmatch(name):
            return False
        if config.is_multimodal_model and (layer := _IMAGE_LAYER.match(name)):
            return not any(own.startswith(layer[0]) for own, *_ in self._parameters.places())
        return bool(
            skippable(model, config)(name, tensor)
            or (hasattr(model, "own_name") and model.own_name(name) is None)
            or (configs.embeds(config) and HEAD.search(name))
        )

    @cached_property
    def _tied(self) -> list[str]:
        """The embedding, and any copy of it that the class keeps as a head."""
        text = self._config.hf_text_config
        if not text.tie_word_embeddings or configs.is_encoder_decoder(self._config):
            return []
        return [
            name
            for name, layer, leaf in self._parameters.places()
            if isinstance(layer, VocabParallelEmbedding) and leaf == "weight"
            if isinstance(layer, ParallelLMHead) or layer.org_vocab_size == text.vocab_size
        ]

    def _as_stored(self, name: str) -> str:
        """From 4.52, transformers renames a multimodal model's tensors as it loads them."""
        if self._config.is_multimodal_model:
            theirs = getattr(transformers, self._config.hf_config.architectures[0], None)
            for pattern, held in getattr(theirs, "_checkpoint_conversion_mapping", {}).items():
                if name.startswith(f"{held}."):
                    return re.sub(r"\^|\(.*\)", "", pattern) + name.removeprefix(held)
        return name


def _check(
    layer: Any,
    leaf: str,
    loader: Any,
    parameter: Tensor,
    part: Tensor,
    given: torch.Size,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Raise Misfit unless `part`, which the class made of a tensor of the `given` shape, fits."""
    if loader is None and hasattr(layer, "quant_method"):
        raise Misfit("its quantiser has repacked. Go without quantization")
    shard = args[0] if args else kwargs.get("loaded_shard_id")
    wanted = stored_shape(layer, leaf, parameter, loader, shard) if loader else parameter.shape
    if wanted is None:
        # The loader takes its rank's slice, which fails if the tensor is too small. DBRX's first
        # reshapes the tensor into a stack of experts.
        ranks = get_tensor_model_parallel_world_size()
        widths = [size * times for size in parameter.shape for times in (1, ranks)]
        reshaped = (part.dim(), parameter.dim()) == (2, 3) and part.shape[-1] not in widths
        if reshaped or part.numel() > parameter.numel() * ranks:
            raise Misfit.of_shape(given)
        twin: Any = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
        twin.__class__, twin.__dict__ = type(parameter), dict(vars(parameter))
        loader(twin, part, *args, **kwargs)
    elif list(wanted) != list(part.shape) and not part.numel() == parameter.numel() == 1:
        raise Misfit.of_shape(given, wanted if part.shape == given else None)


@contextmanager
def _silenced(module: str) -> Iterator[None]:
    """Some classes warn of every tensor that a call lacks."""
    logger = logging.getLogger(module)
    logger.addFilter(nothing := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(nothing)
