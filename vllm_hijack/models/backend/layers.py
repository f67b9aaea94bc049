"""Read what each attention layer asks for, from its call of the attention interface."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import numpy as np
import torch
from transformers.masking_utils import AttentionMaskInterface

from vllm_hijack.models.backend import packed
from vllm_hijack.models.backend.plan import Layer
from vllm_hijack.models.backend.stand_in import alike
from vllm_hijack.ops.attention import Span, attend, make_tiles

_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")


class NotPaged(Exception):
    """Why a model can't run on packed tokens and the paged cache."""


def _mask(cache_position: torch.Tensor, mask_function: Callable[..., Any], **_: Any) -> Any:
    """A mask that carries its rule to the layers that use it. Only a probe asks for one."""
    mask: Any = _causal_mask(len(cache_position))
    mask.rule = mask_function
    return mask


AttentionMaskInterface.register(packed.NAME, _mask)


class Recorder:
    """Stands in for attention, mixing no tokens, and keeps what it was given.

    With the longest sequence's `length`, it reads the masks that the model makes. Without, it
    expects the blank one of `packed.hidden_states`.
    """

    def __init__(self, length: int | None = None, config: Any = None) -> None:
        self._length, self._config = length, config
        self.layers: list[Layer] = []
        #: Each has one row for each token.
        self.tensors: list[torch.Tensor] = []

    def agrees(self, rows: Any, other: Recorder, others_rows: Any) -> bool:
        return len(self.tensors) == len(other.tensors) and all(
            alike(ours[rows], theirs[others_rows])
            for ours, theirs in zip(self.tensors, other.tensors)
        )

    def __call__(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> torch.Tensor:
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        if q.dim() != 3 or len(k) != len(q):
            raise NotPaged("its attention has more keys than tokens")
        layer = Layer(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            key_size=k.shape[2],
            value_size=v.shape[2],
            scale=options.get("scaling") or k.shape[2] ** -0.5,
            soft_cap=options.get("softcap"),
            sinks=options.get("s_aux") is not None,
        )
        if self._length:
            _check_formula(module, layer, len(q), options)
            layer = layer._replace(window=self._window(attention_mask, len(q), self._length))
        elif attention_mask is not None and attention_mask.untyped_storage().size() > 4:
            raise NotPaged("its layers make masks of their own")
        self.layers.append(layer)
        self.tensors += [q.clone(), k.clone(), v.clone()]
        shared = torch.arange(layer.heads) // (layer.heads // layer.kv_heads)
        return ((v + k.mean(-1, True))[:, shared] + q.mean(-1, True))[None].contiguous()

    def _window(self, mask: Any, tokens: int, length: int) -> int | None:
        if hasattr(mask, "rule"):
            return _window_of_rule(mask.rule, length)
        # The model's own mask is known for this short prompt only, so the config must be plain.
        local = local_keys(self._config, length)
        causal = _causal_mask(tokens) == 0
        if local or mask is None or not torch.equal(mask[..., :tokens] == 0, causal):
            raise NotPaged("its layers make masks of their own")
        return None


def record_packed(model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Recorder:
    recorder = Recorder()
    recorder.tensors.append(packed.hidden_states(model, tokens, positions, recorder))
    return recorder


def local_keys(config: Any, length: int) -> list[str]:
    """The config's keys that may keep a token from seeing all of `length` tokens."""
    return [
        key
        for key, value in vars(config.get_text_config()).items()
        if ("window" in key or key == "attention_chunk_size")
        and "layer" not in key
        and type(value) is int
        and 0 < value < length
    ]


def _window_of_rule(rule: Callable[..., Any], length: int) -> int | None:
    """The window that the rule amounts to in a sequence of `length` tokens, if it hides any."""
    zero, keys = torch.tensor(0), torch.arange(length)
    window = int(rule(zero, zero, keys[-1], keys).sum())
    for query in keys[[0, length // 2, max(length - 2, 0), -1]]:
        if not torch.equal(
            rule(zero, zero, query, keys), (keys <= query) & (keys > query - window)
        ):
            raise NotPaged("its mask is neither causal nor a sliding window")
    return window if window < length else None


def _check_formula(module: Any, layer: Layer, tokens: int, options: dict[str, Any]) -> None:
    """A model's eager attention may hold more than it tells the interface, so compare the two."""
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    if eager is None:
        for name, value in options.items():
            if torch.is_tensor(value) and name not in _UNDERSTOOD:
                raise NotPaged(f"its attention takes {name}")
        return
    q = 3 * torch.randn(tokens, layer.heads, layer.key_size)
    k, v = (torch.randn(tokens, layer.kv_heads, n) for n in (layer.key_size, layer.value_size))
    tiles = make_tiles([Span(tokens, np.arange(tokens))], q.device)
    ours = attend(q, k, v, tiles, layer.scale, soft_cap=layer.soft_cap, sinks=options.get("s_aux"))
    batched = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    if not alike(ours, eager(module, *batched, _causal_mask(tokens), **options)[0][0]):
        raise NotPaged("its attention has a formula of its own")


def _causal_mask(tokens: int) -> torch.Tensor:
    return torch.full((1, 1, tokens, tokens), torch.finfo(torch.float32).min).triu(1)
