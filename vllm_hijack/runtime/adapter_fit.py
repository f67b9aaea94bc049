"""Whether an adapter fits a worker's model. vLLM pads what is small, and drops what is unknown."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from vllm_hijack.compat.lora import name_in
from vllm_hijack.core.errors import UnsupportedError, some
from vllm_hijack.runtime import adapter_files
from vllm_hijack.runtime.adapter_files import Adapter

from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

# How transformers, now and before 4.52, names the language model within a multimodal one.
_WITHIN = re.compile(r"^(model\.language_model|language_model\.model)\.|^language_model\.(?=lm_)")
_LAYER = re.compile(r"\.\d+\.")
_OTHER_BASE = "It was made for another base model."
_MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."
_ROWS = 4096
_LAYOUTS: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()


def check_limits(adapter: Adapter, lora_config: Any) -> None:
    rank = max(adapter.config["r"], *(pair["A"].shape[0] for pair in adapter.factors.values()))
    if rank > lora_config.max_lora_rank:
        raise adapter.refusal(
            f"has rank {rank}, and max_lora_rank is {lora_config.max_lora_rank}. Start the engine "
            "with a higher max_lora_rank."
        )
    added = max((shape[0] for shape in adapter.new_tokens.values()), default=0)
    if added > lora_config.lora_extra_vocab_size:
        raise adapter.refusal(
            f"adds {added} tokens to the vocabulary, and lora_extra_vocab_size is "
            f"{lora_config.lora_extra_vocab_size}. Start the engine with a higher one."
        )


def names_in(worker_manager: Any, adapter: Adapter) -> dict[str, str]:
    """The name to load each of the adapter's modules under. Raises if the adapter doesn't fit."""
    if worker_manager not in _LAYOUTS:
        _LAYOUTS[worker_manager] = Layout(worker_manager._adapter_manager)
    return _LAYOUTS[worker_manager].names(adapter)


class Layout:
    """The modules that take an adapter, with their sizes before any split across workers."""

    def __init__(self, manager: Any) -> None:
        self._model, self._config = manager.model, manager.lora_config
        self._vocabulary, self._kinds = manager.vocab_size, manager.supported_lora_modules
        self._own_name = getattr(self._model, "own_name", partial(name_in, self._model))
        self._modules = dict(self._model.named_modules(remove_duplicate=False))
        self._sizes = dict(_sizes(manager))
        self._in_any_layer = {_LAYER.sub(".0.", name, 1) for name in self._sizes}
        absent = (name for name, own in self._modules.items() if isinstance(own, PPMissingLayer))
        self._in_other_stages = tuple(f"{name}." for name in absent)
        self._verdicts: weakref.WeakKeyDictionary[Adapter, Any] = weakref.WeakKeyDictionary()

    def names(self, adapter: Adapter) -> dict[str, str]:
        if adapter not in self._verdicts:
            try:
                self._verdicts[adapter] = self._fit(adapter)
            except UnsupportedError as error:
                self._verdicts[adapter] = str(error)
        if isinstance(verdict := self._verdicts[adapter], str):
            raise UnsupportedError(verdict)
        return verdict

    def _fit(self, adapter: Adapter) -> dict[str, str]:
        check_limits(adapter, self._config)
        # A native class has no name for the vision tower, which it never runs.
        names = {old: self._rename(old) for old in adapter.factors if self._own_name(old)}
        if unknown := [old for old, new in names.items() if not self._has(self._own_name(new))]:
            raise adapter.refusal(self._why_unknown(unknown))
        for old, new in names.items():
            for problem in self._misfits(adapter, old, self._own_name(new)):
                raise adapter.refusal(problem)
        tensors = adapter_files.load(adapter.weights) if adapter.copies else {}
        for old, key in adapter.copies.items():
            if why := self._difference(self._own_name(self._rename(old)), tensors[key]):
                raise adapter.refusal(f"holds a whole weight for {old}, {why}")
        return names

    def _rename(self, name: str) -> str:
        alone = _WITHIN.sub(lambda found: "model." if found[1] else "", name)
        ways = name, alone, f"language_model.{alone}"
        return next((own for own in ways if self._has(self._own_name(own) or own)), alone)

    def _has(self, name: str) -> bool:
        if f"{name}.".startswith(self._in_other_stages):
            return _LAYER.sub(".0.", name, 1) in self._in_any_layer or (
                not _LAYER.search(name) and name.rpartition(".")[2] in self._kinds
            )
        return name in self._sizes

    def _why_unknown(self, modules: list[str]) -> str:
        owns = (self._own_name(self._rename(name)) for name in modules)
        if all(_LAYER.sub(".0.", name, 1) in self._in_any_layer for name in owns):
            return f"has layers that the model lacks: {some(modules, 2)}. {_OTHER_BASE}"
        known = sorted(name.replace(".0.", ".N.", 1) for name in self._in_any_layer)
        return (
            f"has target_modules that the model lacks or vLLM can't adapt: {some(modules, 3)}. "
            f"This model takes {some(known, 12)}. If it is the adapter's base, merge the two with "
            "PEFT's merge_and_unload, and serve that."
        )

    def _misfits(self, adapter: Adapter, module: str, own: str) -> Iterator[str]:
        if own not in self._sizes:  # another pipeline stage has it
            return
        pair, wanted = adapter.factors[module], self._sizes[own]
        given = pair["A"].shape[1], pair["B"].shape[0]
        if kind := self._model.embedding_modules.get(own.rpartition(".")[2]):
            side = int(kind == "output_embeddings")
            added, width = adapter.new_tokens.get(kind, (0, wanted[1 - side]))
            if adapter.new_tokens and (kind not in adapter.new_tokens or width != wanted[1 - side]):
                yield f"has no {kind} of width {wanted[1 - side]} in its new_embeddings file."
            # With embeddings for added tokens, the matrices may be padded past those.
            room = self._config.lora_extra_vocab_size if added else 0
            if not 0 <= given[side] - self._vocabulary <= room:
                yield (
                    f"has a vocabulary of {given[side]} in {module}, and the model has "
                    f"{self._vocabulary}. {_MERGE}"
                )
            wanted = (wanted[0], given[1]) if side else (given[0], wanted[1])
        if given != wanted:
            yield (
                f"maps {given[0]} features to {given[1]} in {module}, where the model maps "
                f"{wanted[0]} to {wanted[1]}. {_OTHER_BASE}"
            )

    def _difference(self, name: str, weight: torch.Tensor) -> str | None:
        """PEFT would put this weight in the model. It can be left out if that changes nothing."""
        module: Any = self._modules.get(name)
        module = getattr(module, "base_layer", module)
        if not isinstance(module, (VocabParallelEmbedding, PPMissingLayer)):
            return f"which vLLM can't apply. {_MERGE}"
        if getattr(module, "tp_size", 0) != 1 or not hasattr(module, "weight"):
            return (
                "which can't be compared with a quantised or split model's. If it was not trained, "
                "save the adapter with save_embedding_layers=False."
            )
        own = module.weight.data[: module.org_vocab_size]
        if len(weight) != len(own):
            return f"with a vocabulary of {len(weight)}, and the model has {len(own)}. {_MERGE}"
        # The two may have been rounded to different dtypes, of which bfloat16 is the coarsest.
        if weight.shape != own.shape or not all(
            torch.allclose(theirs.float(), ours.cpu().float(), rtol=2**-7, atol=1e-7)
            for theirs, ours in zip(weight.split(_ROWS), own.split(_ROWS))
        ):
            return f"which differs from the model's. {_MERGE}"
        return None


def _sizes(manager: Any) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each name that an adapter may use, with the features that go in and that come out."""
    for name, wrapper in manager.modules.items():
        base = getattr(wrapper, "base_layer", None)
        if hasattr(wrapper, "hidden_size") and not hasattr(base, "input_size"):  # the logits
            yield name, (wrapper.hidden_size, manager.vocab_size)
        elif isinstance(base, VocabParallelEmbedding):
            yield name, (manager.vocab_size, base.embedding_dim)
        elif base is not None and hasattr(base, "input_size"):
            outputs = getattr(base, "output_sizes", None) or [base.output_size]
            if hasattr(base, "total_num_kv_heads"):  # `output_sizes` counts a head for each copy
                heads = base.total_num_heads, base.total_num_kv_heads, base.total_num_kv_heads
                outputs = [count * base.head_size for count in heads]
            if parts := manager.packed_modules.get(name):
                yield from ((part, (base.input_size, size)) for part, size in zip(parts, outputs))
            else:
                yield name, (base.input_size, sum(outputs))
