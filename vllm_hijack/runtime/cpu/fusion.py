"""Run an MLP, or a whole decoder layer, as one native call.

A module is fused only if each of its parts would run on our kernels anyway. So a part that an
adapter, a quantiser, a fork, a pack or a hook has changed is never skipped.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from types import FunctionType
from typing import Any, Callable

from torch import Tensor, nn

from vllm_hijack.compat.attention import IS_GIVEN_STEP, current, is_causal, step_in
from vllm_hijack.compat.layers import is_plain_norm
from vllm_hijack.ops.cpu import decoder, kernels, records
from vllm_hijack.runtime import packed_qkv, quantised
from vllm_hijack.runtime.cpu import layers
from vllm_hijack.runtime.cpu.attention import CpuAttention, CpuMetadata
from vllm_hijack.runtime.cpu.watch import Watch
from vllm_hijack.runtime.quantised import methods

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers import activation, layernorm, linear

_LINEARS = (
    linear.QKVParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.RowParallelLinear,
    linear.ReplicatedLinear,
)
#: Where a module keeps its native form, and a model the watch on all of its layers.
_FUSED, _WATCH = "hijack_fused", "hijack_watch"


class Unfit(Exception):
    """A module can't be fused."""


def expect(holds: object) -> None:
    if not holds:
        raise Unfit


def _comes_from(home: str, owner: Any, method: str) -> bool:
    function = inspect.getattr_static(owner, method, None)
    function = function.__func__ if type(function) is staticmethod else function
    return type(function) is FunctionType and function.__globals__["__name__"] == home


def linear_of(module: Any) -> records.Linear:
    expect(type(module) in _LINEARS and not module.skip_bias_add)
    weight: Any = (quantised.matrices_of(module.weight) or [module.weight])[0]
    is_plain = weight is module.weight
    expect(_comes_from((layers if is_plain else methods).__name__, module.quant_method, "apply"))
    expect(get_tensor_model_parallel_world_size() == 1)
    expect(records.is_dense(module.weight) if is_plain else module.weight.is_cpu)
    return records.Linear(weight, module.bias, kernels.may_round(weight, module.weight.dtype))


def _norm(module: Any) -> records.Norm:
    gemma = type(module) is layernorm.GemmaRMSNorm
    expect(gemma or type(module) is layernorm.RMSNorm)
    expect(_comes_from(layers.__name__, module, "forward_static" if gemma else "forward_native"))
    expect(is_plain_norm(module))
    return records.Norm(module.weight, module.variance_epsilon, offset=gemma)


def _mlp(module: Any) -> records.Mlp:
    gate = module.act_fn
    expect(type(gate) in (activation.SiluAndMul, activation.GeluAndMul))
    expect(_comes_from(layers.__name__, gate, "forward_native") and layers.activation_of(gate))
    name = str(layers.activation_of(gate))
    return records.Mlp(linear_of(module.gate_up_proj), linear_of(module.down_proj), name)


def _parts(layer: Any, home: str | None) -> decoder.Parts:
    attention, optional = layer.self_attn, {}
    expect(_comes_from(home or packed_qkv.__name__, attention, "forward"))
    expect(_comes_from(home or __name__, layer.mlp, "forward"))
    rotary, impl = attention.rotary_emb, attention.attn.impl
    expect(packed_qkv.can_pack(rotary.__class__) and type(impl) is CpuAttention)
    expect(impl.head_size <= records.LARGEST_HEAD and records.is_dense(rotary.cos_sin_cache))
    kind = {"attn_type": layer._attn_type} if hasattr(layer, "_attn_type") else {}
    expect(is_causal(attention.attn, kind))
    before_mlp = layer.post_attention_layernorm
    if hasattr(layer, "pre_feedforward_layernorm"):
        optional["after_attention"] = _norm(before_mlp)
        optional["after_mlp"] = _norm(layer.post_feedforward_layernorm)
        before_mlp = layer.pre_feedforward_layernorm
    if home and attention.norms_first:
        optional.update(query_norm=_norm(attention.q_norm), key_norm=_norm(attention.k_norm))
    return decoder.Parts(
        _norm(layer.input_layernorm),
        linear_of(attention.qkv_proj),
        records.Rotary(rotary.cos_sin_cache, rotary.is_neox_style),
        impl.settings,
        linear_of(attention.o_proj),
        _norm(before_mlp),
        _mlp(layer.mlp),
        **optional,
    )


class _Fused:
    """A module's native form, if it has one. `key` stands for whatever else that was built on."""

    def __init__(self, module: nn.Module, key: Any, build: Callable[[], Any]) -> None:
        self.key, self.native, self.watch = key, None, Watch([module])
        if self.is_hooked():
            self.key = object()  # building may call the parts, so it waits until the hooks are gone
            return
        with suppress(Unfit):
            self.native = build()
        self.watch = Watch([module])  # and it may move their tensors

    def is_hooked(self) -> bool:
        return any(self.watch.hooks)


def native_form(module: nn.Module, x: Tensor, key: Any, build: Callable[[], Any]) -> Any:
    """What `build` gives, for as long as the module is unchanged, unless it can't run on `x`."""
    if not (x.dim() == 2 and x.stride(1) == 1 and kernels.can_take(x)):
        return None
    fused = module.__dict__.get(_FUSED)
    if fused is None or fused.key != key or not fused.watch.is_current():
        fused = module.__dict__[_FUSED] = _Fused(module, key, build)
    native = fused.native
    fit = native and not fused.is_hooked() and kernels.multiplies_best(native.dtype, len(x))
    return native if fit else None


def run_layer(
    layer: Any,
    positions: Tensor,
    x: Tensor,
    cache: Tensor | None,
    metadata: Any,
    residual: Tensor | None,
    home: str | None = None,
) -> tuple[Tensor, Tensor] | None:
    """The layer's result, or None if it can't be fused.

    `home` is the module that defines a native class's attention and MLP.
    """
    paged = type(metadata) is CpuMetadata and metadata.block_tables
    if not paged or cache is None or cache.dim() != 5:
        return None
    key = cache.data_ptr(), cache.shape, cache.dtype
    stack, metadata.waiting = metadata.waiting, None
    # While layers wait, `run_together` has already looked at them all.
    fused = stack and layer.__dict__.get(_FUSED)
    native = fused.native if fused and fused.key == key else None
    if not (native and kernels.multiplies_best(native.dtype, stack.tokens)):
        native = native_form(layer, x, key, lambda: decoder.Layer(_parts(layer, home), cache))
    if metadata.last_layer is layer:
        metadata.last_layer = None
    if native is None:
        if stack:
            stack.run()
        return None
    stack = stack or decoder.Stack(metadata.step, metadata.checked(positions), x, residual)
    stack.add(native)
    if metadata.last_layer is None:
        stack.run()
    else:
        metadata.waiting = stack
    return stack.x, stack.residual


def run_together(model: Any, metadata: Any, home: str = __name__) -> None:
    """Let this step's layers wait for the last, in a model that only hands their results on.

    Weights push Python out of the processor's caches, so between layers it is several times slower.
    """
    if type(metadata) is not CpuMetadata:
        return
    own = list(model.layers)[model.start_layer : model.end_layer]
    seen, watch = model.__dict__.get(_WATCH, (None, None))
    if seen != own or not watch.is_current():
        model.__dict__[_WATCH] = own, (watch := Watch(own))
        for layer in own:
            layer.__dict__.pop(_FUSED, None)
    watched = any(watch.hooks) or any(
        layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__
        for layer in own
    )
    alike = len(set(map(type, own))) == 1 and _comes_from(home, own[0], "forward")
    metadata.last_layer = own[-1] if alike and not watched else None


def model_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, input_ids: Any, positions: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self, "aux_hidden_state_layers", ()):  # which are read between layers
            run_together(self, args[1] if IS_GIVEN_STEP and args[1:] else step_in(kwargs))
        return stock(self, input_ids, positions, *args, **kwargs)

    return forward


def layer_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(
        self: Any,
        positions: Tensor,
        hidden_states: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        residual: Tensor | None,
    ) -> Any:
        arguments = (self, positions, hidden_states, kv_cache, attn_metadata, residual)
        return run_layer(*arguments) or stock(*arguments)

    def without_step(self: Any, positions: Tensor, hidden_states: Tensor, residual: Any) -> Any:
        arguments = self, positions, hidden_states
        fused = run_layer(*arguments, *current(self.self_attn.attn), residual)
        return fused or stock(*arguments, residual)

    return forward if IS_GIVEN_STEP else without_step


def mlp_forward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor) -> Tensor:
        native = native_form(self, x, None, lambda: decoder.FeedForward(_mlp(self)))
        return native.run(x) if native else stock(self, x)

    return forward
