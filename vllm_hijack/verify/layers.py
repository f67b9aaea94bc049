"""Record what each decoder layer computes, in vLLM or in transformers, and compare the two."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
# In float32, rounding stays far below this share of a hidden state's size.
_FLOOR = 1e-4

#: By layer and part: for each call, the tensors that it returned, as `[tokens, hidden_size]`.
Calls = dict[tuple[int, str], list[list[torch.Tensor]]]


@contextmanager
def recorded(model: nn.Module, config: Any) -> Iterator[Calls]:
    calls: Calls = defaultdict(list)

    def keep(place: tuple[int, str], module: Any, args: Any, output: Any) -> None:
        parts = output[:2] if isinstance(output, tuple) else [output]
        states = [t for t in parts if isinstance(t, torch.Tensor) and t.dim() in (2, 3)]
        with torch.inference_mode(False):
            calls[place].append([t.reshape(-1, t.shape[-1]).clone() for t in states])

    count = getattr(config, "num_hidden_layers", None)
    stacks = (m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    stack = max(stacks, key=lambda m: sum(p.numel() for p in m.parameters()), default=())
    with ExitStack() as hooks:
        for index, own in enumerate(stack):
            attention = next((getattr(own, n) for n in _ATTENTION if hasattr(own, n)), None)
            for part, module in (("attention", attention), ("output", own)):
                if module is not None:
                    hooks.enter_context(module.register_forward_hook(partial(keep, (index, part))))
        yield calls


def distance(values: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative, in the L2 norm. A NaN is infinitely far."""
    return ((values - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf).item()


def first_divergence(
    calls: Calls, expected: dict[Any, Any], prompt: int, decodes: int
) -> dict[str, Any]:
    """`expected` has, for each place, transformers' float32 states and its own error there."""
    places = [place for place in sorted(calls) if place in expected]
    for place in places:
        states, own_error = expected[place]
        error = min(distance(own, states) for own in _readings(calls[place], prompt, decodes))
        if error > max(_FLOOR, 3 * own_error):
            index, part = place
            where = "in its attention" if part == "attention" else "after its attention"
            where = where if (index, "attention") in places else "somewhere"
            return {"layer": index, "where": f"layer {index}, {where}, by {error:.2g} of its size"}
    if not places:
        return {"layer": None, "where": "unknown: this model's layers can't be watched"}
    return {
        "layer": None,
        "where": "in no layer, so in the last norm or the head, or in a kernel that fuses layers",
    }


def _readings(calls: list[list[torch.Tensor]], prompt: int, decodes: int) -> list[torch.Tensor]:
    """A layer of vLLM's returns its hidden state whole, or as two terms of a sum."""
    host = [[t.cpu().float() for t in call] for call in calls]
    readings = []
    for terms in (1, 2):
        rows = [sum(call[1:terms], call[0]) for call in host]
        prefill = len(rows) - decodes  # a call may have padding after its tokens
        readings.append(
            torch.cat([torch.cat(rows[:prefill])[:prompt], *(r[:1] for r in rows[prefill:])])
        )
    return readings
