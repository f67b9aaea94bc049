"""The vLLM model class around one of transformers' that pools. It keeps no cache."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm_hijack.compat.configs import also_from_vllm_config
from vllm_hijack.models.backend import swaps, weights
from vllm_hijack.models.backend.names import Names
from vllm_hijack.models.backend.plan import Parts, Plan
from vllm_hijack.models.backend.sharding import GATHERED
from vllm_hijack.models.pooling import whole
from vllm_hijack.models.pooling.recipe import Recipe
from vllm_hijack.models.quantised import BUILDING
from vllm_hijack.ops.lanes import side_by_side
from vllm_hijack.ops.widened import widening
from vllm_hijack.runtime.device import is_host

from vllm.distributed import get_tensor_model_parallel_world_size

# The heads of other tasks, which a checkpoint may still hold.
_OTHER_HEADS = r"(^|\.)pooler\.|^(cls|decoder|head|lm_head|lm_predictions|vocab_[a-z_]+)\."
# Tokens in a forward, and the share of a text that may be padding. On the host the activations
# should stay in the processor's cache, and on a GPU each forward has a price of its own.
_ON_HOST, _ON_DEVICE = (1024, 0.05), (1 << 15, 0.3)


def class_for(hf_class: type, recipe: Recipe | None) -> type:
    members = {"hf_class": hf_class, "recipe": recipe, "__module__": __name__}
    return type(f"Pooling{hf_class.__name__}", (PoolingModel,), members)


class PoolingModel(nn.Module):
    hf_class: type
    recipe: Recipe
    bitsandbytes_stacked_params_mapping: ClassVar[dict[str, Any]] = {}

    @also_from_vllm_config
    def __init__(self, config: Any, cache_config: Any = None, quant_config: Any = None) -> None:
        super().__init__()
        self.config, model = config, whole.build(self.hf_class, config)
        weights.widen(model)
        names = Names(model)
        names.ignored.append(_OTHER_HEADS)
        splits = (GATHERED,) if get_tensor_model_parallel_world_size() > 1 else ()
        if splits or quant_config or BUILDING.get():
            swaps.swap(model, Plan(parts=Parts(self.recipe.kept), splits=splits), quant_config)
        else:  # torch's own linear layers are the faster for many tokens
            swaps.swap_experts(model, None)
        # Ranks must meet in one order, and other code may keep the last batch's tables.
        is_plain = self.recipe.pads and self.hf_class.__module__.startswith("transformers.")
        self._has_lanes = is_plain and not splits
        weights.allocate(model)
        vars(self).update(hf_model=model, loader=weights.Loader(model, names))
        for key in ("_modules", "_parameters", "_buffers"):
            vars(self)[key].update(vars(model)[key])

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.loader.load(weights)

    def forward(
        self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor | None = None, **_: Any
    ) -> list[Tensor]:
        starts = (positions == 0).nonzero().flatten().tolist()[1:]
        texts = input_ids.tensor_split(starts)
        types = () if token_type_ids is None else token_type_ids.tensor_split(starts)
        model, on_host = self.hf_model, is_host(input_ids.device)
        tokens, padding = _ON_HOST if on_host else _ON_DEVICE
        batches = list(whole.batches(list(map(len, texts)), tokens, padding * self.recipe.pads))

        def read(batch: list[int]) -> list[Tensor]:
            own = [texts[index] for index in batch], [types[index] for index in batch if types]
            with widening(model.dtype, input_ids.device), torch.inference_mode():
                return [rows.float() for rows in whole.read(model, *own)]

        with whole.reading(model, texts):
            done = (
                side_by_side(read, batches) if on_host and self._has_lanes else map(read, batches)
            )
            results = dict(zip(chain(*batches), chain(*done)))
        return [results[index] for index in range(len(texts))]
