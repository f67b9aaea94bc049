"""Run a decoder layer of transformers' as one native call, if `formula` finds it of Llama's shape.

The model's own code still runs around its layers, and gives them their rotary angles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from vllm_hijack.models.backend import formula
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.ops.cpu import decoder, records
from vllm_hijack.ops.quantised import Quantised
from vllm_hijack.runtime.cpu import fusion
from vllm_hijack.runtime.cpu.attention import CpuAttention, CpuMetadata
from vllm_hijack.runtime.cpu.fusion import Unfit, expect

_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass
class Step:
    caches: list[Tensor]
    metadata: Any
    #: The attention calls that are still to come. A fused layer takes its own.
    calls: Iterator[Any]

    def __post_init__(self) -> None:
        self._tables: dict[int, tuple[Any, records.Rotary | None]] = {}

    @cached_property
    def rows(self) -> records.Positions:
        """Each token has its own row of a table of angles."""
        return records.Positions(torch.arange(self.metadata.step.tokens))

    def rotary(self, angles: Any) -> records.Rotary | None:
        """None unless both halves of a head turn by the same angles, as the kernel has them."""
        if id(angles) not in self._tables:
            tokens = self.metadata.step.tokens
            both = torch.stack(angles, -2) if angles else torch.empty(tokens, 2, 0)
            first, second = both.reshape(tokens, 2, both.shape[-1]).tensor_split(2, -1)
            rotary = records.Rotary(first.flatten(1), neox=True) if first.equal(second) else None
            self._tables[id(angles)] = angles, rotary
        return self._tables[id(angles)][1]


STEP: ContextVar[Step | None] = ContextVar("fused_step", default=None)


def install(model: nn.Module, plan: Plan, attentions: Iterable[Any], caches: list[int]) -> None:
    for own, attention, cache in zip(plan.layers, attentions, caches):
        name = own.owner.rpartition(".")[0]
        layer = model.get_submodule(name)
        if any(mixer.name.startswith(f"{name}.") for mixer in plan.mixers):
            continue  # a trace would touch its states
        shapes = {
            plan.caches[own.source],
            *((own.kv_heads, n) for n in (own.key_size, own.value_size)),
        }
        is_usual = len(shapes) == caches.count(cache) == 1 and not own.sinks
        if is_usual and type(attention.impl) is CpuAttention and "forward" not in vars(layer):
            layer.forward = partial(_forward, layer, attention, cache)


def _forward(layer: Any, attention: Any, index: int, *args: Any, **kwargs: Any) -> Any:
    stock, step = partial(type(layer).forward, layer, *args, **kwargs), STEP.get()
    if step is None or type(step.metadata) is not CpuMetadata or not step.metadata.block_tables:
        return stock()
    x, cache = args[0] if args else kwargs.get("hidden_states"), step.caches[index]
    pairs = {key: own for key, own in (*enumerate(args), *kwargs.items()) if type(own) is tuple}
    if not isinstance(x, Tensor) or x.shape[:-1] != (1, step.metadata.step.tokens):
        return stock()
    key, flat = (cache.data_ptr(), cache.shape, cache.dtype), x[0]
    build = partial(_Layer, layer, stock, x, pairs, attention.impl, cache)
    native = fusion.native_form(layer, flat, key, build)
    if not (native and (rotary := step.rotary(pairs.get(native.angles, ())))):
        return stock()
    next(step.calls)
    stack = decoder.Stack(step.metadata.step, step.rows, flat, None)
    stack.add(native.turned_by(rotary))
    stack.run()
    y = stack.x.add_(stack.residual)[None]
    return (y,) if native.wraps else y


class _Layer(decoder.Layer):
    def __init__(
        self, layer: Any, run: Callable[[], Any], x: Tensor, pairs: Any, impl: Any, cache: Tensor
    ) -> None:
        found = formula.read(layer, run, x, pairs, impl.head_size)
        self.angles, self.wraps = found.angles, found.wraps
        heads = [own.output_size / impl.head_size for own in found.qkv]
        expect(heads == [impl.num_heads, *[impl.num_kv_heads] * 2])
        expect(
            all(
                own.shape[-2:] == (x.shape[1], impl.head_size)
                for own in pairs.get(found.angles, ())
            )
        )
        norms = {name: _norm(module) for name, module in found.norms.items()}
        activation, out, down = (
            _activation(found.activation),
            *map(fusion.linear_of, (found.out, found.down)),
        )
        qkv, gate_up = _as_one(found.qkv), _as_one(found.gate_up)
        given = {"qkv": qkv, "out": out, "mlp": records.Mlp(gate_up, down, activation), **norms}
        unset = records.Rotary(torch.empty(0, 0), neox=True)
        try:
            super().__init__(decoder.Parts(rotary=unset, attention=impl.settings, **given), cache)  # type: ignore[arg-type]
        except ValueError as error:  # such as for a norm over all heads
            raise Unfit from error
        # A trainer may free plain weights, so nothing here may keep them alive.
        self._held = [own.weight for own in (qkv, gate_up) if own.dtype is None]


def _as_one(modules: list[Any]) -> records.Linear:
    """One layer that gives the results of these side by side."""
    own = list(map(fusion.linear_of, modules))
    expect(len({(each.dtype, each.bias is None) for each in own}) == 1)
    bias = None if own[0].bias is None else _side_by_side([module.bias for module in modules])
    if own[0].dtype is None:
        weight: Any = Quantised([part for each in own for part in each.weight.parts])  # type: ignore[union-attr]
    else:
        weight = _side_by_side([module.weight for module in modules])
    return records.Linear(weight, bias, own[0].rounds)


@torch.inference_mode(False)
def _side_by_side(parameters: list[Tensor]) -> Tensor:
    """Move parameters into one tensor. Updates still reach them there."""
    whole = torch.cat([own.data for own in parameters])
    for own, part in zip(parameters, whole.split(list(map(len, parameters)))):
        own.data = part
    return whole


def _probe(width: int) -> Tensor:
    """Rows that are small enough for a norm's epsilon to show, and large enough for any limit."""
    values = torch.randn(width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return values * torch.logspace(-5, 4, 10, dtype=torch.float32)[:, None]


def _norm(module: Any) -> records.Norm:
    epsilon = vars(module).get("variance_epsilon", vars(module).get("eps"))
    expect(list(module.state_dict()) == ["weight"] and module.weight.dim() == 1 and epsilon)
    x = _probe(len(module.weight))
    weight, unit = x[5].flip(0), x * (x.square().mean(1, True) + epsilon).rsqrt()
    theirs = torch.func.functional_call(module, {"weight": weight}, (x,))
    offsets = [n for n in (0, 1) if theirs.float().allclose(unit * (n + weight), 1e-4, 1e-6)]
    expect(offsets)
    return records.Norm(module.weight, epsilon, offsets[0])


def _activation(module: Any) -> str:
    expect(not module.state_dict())
    theirs = module(_probe(64))
    names = [name for name, f in _ACTIVATIONS.items() if theirs.allclose(f(_probe(64)), 1e-5, 1e-6)]
    expect(names)
    return names[0]
