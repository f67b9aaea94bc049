"""The vLLM model classes that wrap a Hugging Face model."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from vllm_hijack.compat.configs import also_from_vllm_config
from vllm_hijack.models.backend import own_cache, packed, sharding
from vllm_hijack.models.backend.build import build_empty
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.models.backend.weights import allocate, load
from vllm_hijack.runtime.gpu.layers import extended

from vllm.attention import Attention
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.sampler import Sampler


def class_for(hf_class: type, plan: Plan) -> type:
    base = PagedModel if plan.paged else OwnCacheModel
    members = {"hf_class": hf_class, "plan": plan, "__module__": __name__}
    return type(f"Transformers{hf_class.__name__}", (base,), members)


class TransformersModel(nn.Module):
    hf_class: type
    plan: Plan

    def __init__(self, config: Any, attention: str) -> None:
        super().__init__()
        self.config = config
        self.model = build_empty(self.hf_class, config, attention)
        self.rank = get_tensor_model_parallel_rank()
        ranks = get_tensor_model_parallel_world_size()
        sharding.split(self.model, self.plan.splits, self.rank, ranks)
        allocate(self.model)
        self.vocab_size = config.get_text_config().vocab_size
        self.logits_processor = LogitsProcessor(self.vocab_size, logits_as_input=True)
        self.sampler = Sampler()

    def sample(self, logits: torch.Tensor, sampling_metadata: Any) -> Any:
        return self.sampler(logits, sampling_metadata)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        load(self.model, weights)


class PagedModel(TransformersModel):
    """All of a step's tokens in one forward, with attention through vLLM's layer and cache."""

    @also_from_vllm_config
    def __init__(self, config: Any, cache_config: Any = None, quant_config: Any = None) -> None:
        super().__init__(config, packed.NAME)
        self.attention = nn.ModuleList(
            Attention(
                layer.heads,
                self.plan.head_size,
                layer.scale,
                layer.kv_heads,
                cache_config=cache_config,
                logits_soft_cap=layer.soft_cap,
            )
            for layer in self.plan.layers
        )
        for layer, attention in zip(self.plan.layers, self.attention):
            if layer.sinks:
                extended(attention, "attention sinks")

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        kv_caches: list[torch.Tensor],
        attn_metadata: Any,
        intermediate_tensors: Any = None,
    ) -> torch.Tensor:
        layers = zip(self.plan.layers, self.attention, kv_caches)
        size = self.plan.head_size

        def attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
            layer, attention, cache = next(layers)
            if layer.sinks:
                parts = options["s_aux"].split(layer.heads)
                attention.impl.sinks = parts[self.rank % len(parts)]
            q, k, v = (_rows(tensor, size, value.dtype) for tensor in (query, key, value))
            output = attention(q, k, v, cache, attn_metadata).view(1, -1, layer.heads, size)
            return output[..., : layer.value_size].contiguous()

        return packed.hidden_states(self.model, input_ids, positions, attend)

    def compute_logits(self, hidden_states: torch.Tensor, sampling_metadata: Any) -> Any:
        rows = hidden_states.index_select(0, sampling_metadata.selected_token_indices)
        logits = self.model.get_output_embeddings()(rows)[:, : self.vocab_size]
        # Where each rank runs an engine of its own, as in verl, each one samples.
        if self.rank and self.logits_processor.use_gather:
            return None
        logits = packed.finish_logits(logits, self.plan.logit_scale, self.plan.logit_cap)
        return self.logits_processor(None, logits, sampling_metadata)


def _rows(heads_first: torch.Tensor, size: int, dtype: torch.dtype) -> torch.Tensor:
    """`[1, heads, tokens, n]` as `[tokens, heads * size]`. Zeros change no score and no sum."""
    rows = heads_first[0].transpose(0, 1)
    if rows.shape[-1] < size:
        rows = pad(rows, (0, size - rows.shape[-1]))
    return rows.flatten(1).to(dtype).contiguous()


class OwnCacheModel(TransformersModel):
    """One sequence at a time. The work is in `compute_logits`, which is told their tokens."""

    @also_from_vllm_config
    def __init__(self, config: Any, cache_config: Any = None, quant_config: Any = None) -> None:
        super().__init__(config, "eager")
        self._requests: dict[int, str] = {}

    @cached_property
    def sequences(self) -> own_cache.Sequences:
        assert self.plan.way is not None
        return own_cache.Sequences(own_cache.Stepper(self.model, self.plan.way))

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        kv_caches: list[torch.Tensor],
        attn_metadata: Any,
        intermediate_tensors: Any = None,
        *,
        request_ids_to_seq_ids: dict[str, list[int]],
        finished_requests_ids: list[str] | None,
    ) -> torch.Tensor:
        self.sequences.forget(finished_requests_ids or ())
        self._requests = {
            sequence: request
            for request, sequences in request_ids_to_seq_ids.items()
            for sequence in sequences
        }
        return positions

    def compute_logits(self, positions: torch.Tensor, sampling_metadata: Any) -> Any:
        at = positions[sampling_metadata.selected_token_indices].tolist()
        batch = []
        for group in sampling_metadata.seq_groups:
            rows = [*group.prompt_logprob_indices, *group.sample_indices]
            # A prompt is one sequence, and its early chunks may need no logits at all.
            shares = [rows] if group.is_prompt else [[row] for row in rows]
            for sequence, own in zip(group.seq_ids, filter(None, shares)):
                tokens = group.seq_data[sequence].get_token_ids()[: at[own[-1]] + 1]
                batch.append(own_cache.Wanted(self._requests[sequence], sequence, tokens, len(own)))
        decodes = not all(group.is_prompt for group in sampling_metadata.seq_groups)
        results = self.sequences.step(batch, decodes)
        nothing = torch.empty(0, self.vocab_size, device=positions.device)
        logits = torch.cat(results)[:, : self.vocab_size] if results else nothing
        return self.logits_processor(None, logits, sampling_metadata)
