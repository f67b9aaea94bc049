"""The vLLM model classes that wrap a Hugging Face model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.functional import pad

from vllm_hijack.checkpoint import setting
from vllm_hijack.compat.attention import Attention, given_step, name_for
from vllm_hijack.compat.configs import also_from_vllm_config
from vllm_hijack.compat.layers import gathers_to_all
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import States
from vllm_hijack.models.backend import (
    experts,
    fused,
    mixers,
    own_cache,
    packed,
    stages,
    swaps,
    weights,
)
from vllm_hijack.models.backend.build import build_empty
from vllm_hijack.models.backend.names import Names
from vllm_hijack.models.backend.plan import Plan, pattern_of
from vllm_hijack.models.quantised import BUILDING
from vllm_hijack.models.vision import blocks, tiles
from vllm_hijack.models.vision.plan import Sights, Vision
from vllm_hijack.models.vision.processor import Processor
from vllm_hijack.models.vision.tower import Tower
from vllm_hijack.runtime.gpu.layers import extended
from vllm_hijack.runtime.states import KeepsStates

from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.sampler import Sampler
from vllm.sequence import IntermediateTensors


def class_for(hf_class: type, plan: Plan, states: States | None, vision: Vision | None) -> type:
    base = PagedModel if plan.paged else OwnCacheModel
    # vLLM takes these for the ends of modules' names, and an adapter's last names from the mapping.
    ends = (own.partition(r"\.")[2] for own in plan.parts.adaptable)
    adaptable = {end: [end.rpartition(".")[2]] for end in sorted(ends) if "." in end}
    members = {"hf_class": hf_class, "plan": plan, "states": states, "vision": vision}
    members["__module__"] = __name__
    members.update(supported_lora_modules=list(adaptable), packed_modules_mapping=adaptable)
    return type(f"Transformers{hf_class.__name__}", (base,), members)


class TransformersModel(nn.Module):
    """It holds the Hugging Face model's modules as its own, so they have a checkpoint's names."""

    hf_class: type
    plan: Plan
    vision: Vision | None = None
    bitsandbytes_stacked_params_mapping: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Any, attention: str, quant_config: Any) -> None:
        super().__init__()
        model = build_empty(self.hf_class, config, attention)
        self.config, self.vocab_size = config, config.get_text_config().vocab_size
        weights.widen(model)
        names = Names(model)
        self._leave_out(model)
        swaps.swap(model, self.plan, quant_config)
        if BUILDING.get():
            experts.await_quantised(model)
        weights.allocate(model)
        vars(self).update(hf_model=model, loader=weights.Loader(model, names))
        for key in ("_modules", "_parameters", "_buffers"):
            vars(self)[key].update(vars(model)[key])
        self.logits_processor = LogitsProcessor(self.vocab_size, logits_as_input=True)
        self.sampler = Sampler()

    def _leave_out(self, model: Any) -> None:
        pipeline, head = self.plan.pipeline, model.get_output_embeddings()
        if pipeline:
            stages.cut(model, pipeline, get_pp_group().rank_in_group)
        left_out: tuple[str, ...] = ()
        vision = self.vision
        idle = (
            vision.towers if vision and not vision.has_tower(get_pp_group().rank_in_group) else ()
        )
        for name, module in list(model.named_modules()):
            is_unused = pattern_of(name) in self.plan.parts.unused or name in idle
            if is_unused or (module is head and not get_pp_group().is_last_rank):
                if not name.startswith(left_out):
                    swaps.replace(model, name, stages.Absent(module))
                left_out += (f"{name}.",)

    def sample(self, logits: torch.Tensor, sampling_metadata: Any) -> Any:
        return self.sampler(logits, sampling_metadata)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.loader.load(weights)


class PagedModel(TransformersModel, KeepsStates):
    """All of a step's tokens in one forward, with attention through vLLM's layer and cache."""

    states: States | None
    supports_lora = True
    embedding_modules: ClassVar[dict[str, str]] = {}
    embedding_padding_modules: ClassVar[list[str]] = []

    @also_from_vllm_config
    def __init__(
        self,
        config: Any,
        cache_config: Any = None,
        quant_config: Any = None,
        lora_config: Any = None,
    ) -> None:
        super().__init__(config, packed.NAME, quant_config)
        self.rank, self.lora_config = get_tensor_model_parallel_rank(), lora_config
        if lora_config and not hasattr(config, "max_position_embeddings"):  # vLLM's runner asks
            config.max_position_embeddings = None
        self.plan = plan = self.plan.in_stage(get_pp_group().rank_in_group)
        #: For each layer, which of the worker's caches it uses.
        self._caches = [list(plan.caches).index(layer.source) for layer in plan.layers]
        self.attention = nn.ModuleList()
        for layer, cache in zip(plan.layers, self._caches):
            heads, size = plan.caches[layer.source]
            options = {"cache_config": cache_config, "logits_soft_cap": layer.soft_cap}
            options["prefix"] = name_for(cache)
            self.attention.append(Attention(layer.heads, size, layer.scale, heads, **options))
            if layer.sinks:
                extended(self.attention[-1], "attention sinks")
        self._shapes = [plan.caches[layer.source] for layer in plan.layers]
        self._fuses = False
        if self.states:
            self.make_slots(self.states)
            mixers.install(self.hf_model, plan.mixers, self.slots)
        if vision := self.vision:
            stage = get_pp_group().rank_in_group
            self.tower = Tower(self.hf_model, vision, Processor(vision.source), stage)
            self.loader.on_write = self.tower.forget
            for name in vision.towers:
                tiles.split(self.hf_model.get_submodule(name))

    def fuse_layers(self) -> None:
        self._fuses = not self.lora_config
        if self._fuses:
            fused.install(self.hf_model, self.plan, self.attention, self._caches)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "lora_manager":  # it has just put its own layers around the linear ones
            for layer in value.modules.values():
                swaps.as_torchs(layer, layer.base_layer, adapted=True)

    def own_name(self, module: str) -> str:
        """The model's name for an adapter's module, which may have been trained beside a tower."""
        name = self.loader.names.own_name(f"{module}.weight")[0].removesuffix(".weight")
        others = (*self.plan.parts.unused, *(self.vision.towers if self.vision else ()))
        return "" if any(re.match(rf"{own}\.", f"{name}.") for own in others) else name

    @given_step
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        kv_caches: list[torch.Tensor],
        attn_metadata: Any,
        intermediate_tensors: IntermediateTensors | None = None,
        sights: Sights | None = None,
        **requests: Any,
    ) -> torch.Tensor | IntermediateTensors:
        _refuse_padded(self, input_ids)
        layers = zip(self.plan.layers, self.attention, self._caches, self._shapes)

        def attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
            layer, attention, cache, (heads, size) = next(layers)
            if layer.sinks:
                parts = options["s_aux"].split(layer.heads)
                attention.impl.sinks = parts[self.rank % len(parts)]
            if heads != layer.kv_heads:
                key, value = (x.repeat_interleave(heads // layer.kv_heads, 1) for x in (key, value))
            q, k, v = (_rows(tensor, size, value.dtype) for tensor in (query, key, value))
            output = attention(q, k, v, kv_caches[cache], attn_metadata)
            if sights and self.vision and (reach := self.vision.blocks.get(layer.owner)):
                output = output.view(len(q), -1, size)
                own = [x.view(len(q), -1, size) for x in (q, k, v)]
                blocks.redo(output, own, sights, layer, reach, attention, kv_caches[cache])
            return output.view(1, -1, layer.heads, size)[..., : layer.value_size].contiguous()

        step = self.states and self.step_of(positions, kv_caches, attn_metadata, **requests)
        received = intermediate_tensors and intermediate_tensors["hidden_states"]
        fuses = self._fuses and not (sights and self.vision and self.vision.blocks)
        with (
            setting(fused.STEP, fused.Step(kv_caches, attn_metadata, layers) if fuses else None),
            setting(mixers.STEP, step) if step else nullcontext(),
            setting(stages.RECEIVED, received) if self.plan.pipeline else nullcontext(),
            self.tower.showing(sights, positions) if sights else nullcontext(),
        ):
            hidden = packed.hidden_states(self.hf_model, input_ids, positions, attend)
        is_last = not self.plan.pipeline or get_pp_group().is_last_rank
        return hidden if is_last else IntermediateTensors({"hidden_states": hidden})

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        assert self.plan.pipeline is not None
        zeros = torch.zeros(batch_size, *self.plan.pipeline.between, dtype=dtype, device=device)
        return IntermediateTensors({"hidden_states": zeros})

    def compute_logits(self, hidden_states: torch.Tensor, sampling_metadata: Any) -> Any:
        rows = hidden_states.index_select(0, sampling_metadata.selected_token_indices)
        logits = self.hf_model.get_output_embeddings()(rows)[:, : self.vocab_size]
        # Where each rank runs an engine of its own, as in verl, each one samples.
        if self.rank and not gathers_to_all(self.logits_processor):
            return None
        logits = packed.finish_logits(logits, self.plan.logit_scale, self.plan.logit_cap)
        return self.logits_processor(None, logits, sampling_metadata)


def _refuse_padded(model: TransformersModel, input_ids: torch.Tensor) -> None:
    """Some vendors' runners, such as Gaudi's, pad a step. The first is vLLM's own, at the start."""
    if input_ids.dim() > 1:
        raise UnsupportedError(
            f"{type(model.hf_model).__name__} needs the Transformers backend, which takes a step's "
            "tokens in one row. This build of vLLM pads them to [batch, sequence]. Use a model "
            "that vLLM or vllm_hijack has a class for."
        )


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
        super().__init__(config, "eager", quant_config)
        self._requests: dict[int, str] = {}

    @cached_property
    def sequences(self) -> own_cache.Sequences:
        assert self.plan.way is not None
        return own_cache.Sequences(own_cache.Stepper(self.hf_model, self.plan.way))

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        *,
        request_ids_to_seq_ids: dict[str, list[int]] | None = None,
        finished_requests_ids: list[str] | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        _refuse_padded(self, input_ids)
        assert request_ids_to_seq_ids is not None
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
