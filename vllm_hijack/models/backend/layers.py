"""Read what each attention layer asks for, from its call of the attention interface."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import AttentionMaskInterface

from vllm_hijack.checkpoint import setting
from vllm_hijack.models.backend import mixers, packed
from vllm_hijack.models.backend.build import local_keys
from vllm_hijack.models.backend.plan import Layer, Mixer
from vllm_hijack.models.backend.stand_in import alike
from vllm_hijack.ops.attention import Span, attend, make_tiles
from vllm_hijack.runtime.states import Prompt, Slots, Step

TOKENS = (5, 11, 7, 13, 4, 9)
_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")


class NotPaged(Exception):
    """Why a model can't run on packed tokens and the paged cache."""


def _mask(mask_function: Callable[..., Any], **given: Any) -> Any:
    """A mask that carries its rule to the layers that use it. Only a probe asks for one."""
    mask: Any = _causal_mask(given.get("q_length") or len(given["cache_position"]))
    mask.rule = mask_function
    return mask


AttentionMaskInterface.register(packed.NAME, _mask)


class Recorder:
    """Stands in for attention, mixing no tokens, and keeps what it was given.

    With the longest sequence's `length`, it reads the masks that the model makes. Without, it
    expects the blank one of `packed.hidden_states`.
    """

    def __init__(self, model: Any, length: int | None = None) -> None:
        self._length, self._config = length, model.config
        self._names = {module: name for name, module in model.named_modules()}
        self._keys: list[tuple[torch.Tensor, torch.Tensor]] = []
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
        self._keys.append((key, value))
        layer = Layer(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            key_size=k.shape[2],
            value_size=v.shape[2],
            scale=options.get("scaling") or k.shape[2] ** -0.5,
            soft_cap=options.get("softcap"),
            sinks=options.get("s_aux") is not None,
            owner=self._names[module],
            source=next(n for n, own in enumerate(self._keys) if own[0] is key and own[1] is value),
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
        base = getattr(mask, "_base", None)  # a slice that leaves nothing out has the same rule
        whole = base if base is not None and base.shape == mask.shape else mask
        if hasattr(whole, "rule"):
            with _AllText():
                return _window_of_rule(whole.rule, length)
        # The model's own mask is known for this short prompt only, so the config must be plain.
        local = local_keys(self._config, length)
        causal = _causal_mask(tokens) == 0
        if local or mask is None or not torch.equal(mask[..., :tokens] == 0, causal):
            raise NotPaged("its layers make masks of their own")
        return None


class Trial:
    """Runs a stand-in on packed tokens, as an engine would. It takes over the model's mixers."""

    def __init__(self, model: Any, found: Sequence[Mixer] = ()) -> None:
        self.model, self.mixers = model, mixers.install(model, found, Slots(3))

    def run(self, tokens: torch.Tensor, positions: torch.Tensor, step: Step | None) -> Recorder:
        recorder = Recorder(self.model)
        with setting(mixers.STEP, step):
            recorder.tensors.append(packed.hidden_states(self.model, tokens, positions, recorder))
        return recorder

    def prompt(self) -> Recorder:
        """All of `TOKENS`, as one sequence."""
        step = Step([Prompt(slice(0, len(TOKENS)), 0, True)], torch.arange(0))
        return self.run(torch.tensor(TOKENS), torch.arange(len(TOKENS)), step)


class _AllText(TorchFunctionMode):
    """A rule may look up each token's modality. Tokens past the probe's are like its last."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is torch.Tensor.__getitem__ and args[0].shape == (1, len(TOKENS)):
            table, (row, tokens) = args
            return table[row, tokens.clamp(max=len(TOKENS) - 1)]
        return f(*args, **kwargs or {})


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
