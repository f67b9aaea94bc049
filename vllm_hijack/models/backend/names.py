"""From a checkpoint's tensors to those of the model, as transformers renames and converts them."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from vllm_hijack.checkpoint.older_view import IS_NEEDED as IS_5
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.backend import experts
from vllm_hijack.models.backend.stand_in import brief
from vllm_hijack.models.experts import PARTS
from vllm_hijack.models.weights import Weights

_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_STACKED = {"gate_up_proj": tuple(PARTS)[:2], "down_proj": tuple(PARTS)[2:]}


class Names:
    """Made from the empty model, before any of its modules is replaced."""

    def __init__(self, model: Any) -> None:
        #: Each of transformers' tensors, on the meta device.
        self.whole = {name: own.to("meta") for name, own in model.state_dict().items()}
        self._config, self._prefix = model.config, model.base_model_prefix
        self._older = {**_OLD_NAMES, **getattr(model, "_checkpoint_conversion_mapping", {})}
        self._renamings, self._converters = _transforms(model)
        #: The experts that vLLM's layers replace. They take one matrix at a time.
        self.experts = {name for name, _ in experts.plain_in(model)}
        self.ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *_drafts(model.config)]

    @property
    def are_converted(self) -> bool:
        """Whether this model has renamings or conversions beyond those of every model."""
        if not IS_5:
            return self._older != _OLD_NAMES
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        usual = get_checkpoint_conversion_mapping("legacy")
        return len(self._renamings) + len(self._converters) > len(usual)

    def is_ignored(self, *names: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.ignored for name in names)

    def own_name(self, saved: str) -> tuple[str, str | None]:
        """The model's name for a tensor, and the pattern of its converter if it needs one."""
        name, pattern = self._renamed(saved)
        module, _, leaf = saved.rpartition(".")
        if name not in self.whole and leaf != "weight":  # such as a quantised layer's scales
            weight, pattern = self._renamed(f"{module}.weight")
            if weight in self.whole:
                return (weight if pattern else f"{weight.rpartition('.')[0]}.{leaf}"), pattern
        return name, pattern if name in self.whole else None

    def _renamed(self, saved: str) -> tuple[str, str | None]:
        name, pattern = saved, None
        if IS_5:
            from transformers.core_model_loading import rename_source_key

            name, pattern = rename_source_key(saved, self._renamings, self._converters)
        elif old := next((old for old in self._older if re.search(old, saved)), None):
            name = re.sub(old, self._older[old], saved)
        # transformers also loads a checkpoint that was saved from the base model alone.
        for own in (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}.")):
            if own in self.whole:
                return own, pattern
        as_saved = (own for own in (saved, f"{self._prefix}.{saved}") if own in self.whole)
        return next(as_saved, name), None

    def converted(self, weights: Weights) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor with its name in the checkpoint and in the model."""
        waiting: dict[str, list[tuple[str, str, Tensor]]] = {}
        for saved, tensor in weights:
            name, pattern = self.own_name(saved)
            owner, _, leaf = name.rpartition(".")
            if pattern is None:
                yield from ((saved, *own) for own in self.unstacked(name, tensor))
            elif owner in self.experts and (one := re.search(r"\.(\d+)\.\w+\.(\w+)$", saved)):
                part = _STACKED[leaf][self._converter(pattern).source_patterns.index(pattern)]
                yield saved, f"{owner}.{one[1]}.{part}.{one[2]}", tensor
            else:
                waiting.setdefault(name, []).append((saved, pattern, tensor))
                if self._is_complete(name, waiting[name]):
                    yield from self._convert(name, waiting.pop(name))
        for name, group in waiting.items():
            yield from self._convert(name, group)

    def unstacked(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        owner, _, leaf = name.rpartition(".")
        fits = name in self.whole and tensor.shape == self.whole[name].shape
        if not (owner in self.experts and fits):
            yield name, tensor
            return
        for number, expert in enumerate(tensor):
            for part, matrix in zip(_STACKED[leaf], expert.chunk(len(_STACKED[leaf]))):
                yield f"{owner}.{number}.{part}.weight", matrix

    def _converter(self, pattern: str) -> Any:
        return next(own for own in reversed(self._converters) if pattern in own.source_patterns)

    def _is_complete(self, name: str, group: list[tuple[str, str, Tensor]]) -> bool:
        patterns = {pattern for _, pattern, _ in group}
        enough = sum(tensor.numel() for *_, tensor in group) >= self.whole[name].numel()
        return enough and patterns == set(self._converter(group[0][1]).source_patterns)

    def _convert(
        self, name: str, group: list[tuple[str, str, Tensor]]
    ) -> Iterator[tuple[str, str, Tensor]]:
        from transformers.core_model_loading import dot_natural_key

        first, converter = group[0][0], copy.deepcopy(self._converter(group[0][1]))
        for saved, pattern, tensor in sorted(group, key=lambda own: dot_natural_key(own[0])):
            converter.add_tensor(name, saved, pattern, tensor.detach)
        model = SimpleNamespace(config=self._config, get_parameter=self.whole.__getitem__)
        try:
            made = converter.convert(name, model=model, config=self._config)
        except Exception as error:  # transformers' operations, which may raise anything
            raise UnsupportedError(
                f"transformers can't make {name} of {first} and its like ({brief(error)}). Check "
                "that config.json describes these weights, and that no file is missing."
            ) from error
        for own, tensor in made.items():
            whole = tensor[0] if isinstance(tensor, list) else tensor
            yield from ((first, *part) for part in self.unstacked(own, whole))


def _transforms(model: Any) -> tuple[list[Any], list[Any]]:
    if not IS_5:
        return [], []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    both = get_model_conversion_mapping(model)
    converters = [own for own in both if isinstance(own, WeightConverter)]
    return [own for own in both if own not in converters], converters


def _drafts(config: Any) -> list[str]:
    """Patterns of the layers for multi-token prediction, which are stored after the model's own."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or 0
    return [rf"\blayers\.{text.num_hidden_layers + index}\." for index in range(count)]
