"""vLLM's layer of experts, on a function such as `ops.moe.mix`."""

from __future__ import annotations

from typing import Any

from vllm_hijack.core.errors import UnsupportedError

_OF_THE_MIX = ("activation", "apply_router_weight_on_input", "expert_map", "global_num_experts")


def run_layer(mix: Any, layer: Any, x: Any, stacks: Any, options: dict[str, Any]) -> Any:
    """`options` are those that the layer gives its method."""
    routing = {key: own for key, own in options.items() if key not in _OF_THE_MIX}
    return run(mix, options, x, *stacks, *layer.select_experts(hidden_states=x, **routing))


def run(mix: Any, options: dict[str, Any], x: Any, w1: Any, w2: Any, weights: Any, ids: Any) -> Any:
    if (activation := options.get("activation", "silu")) != "silu":
        raise UnsupportedError(
            f"vLLM's class has experts with the activation {activation}, which the portable "
            "runtime lacks. Set VLLM_HIJACK_ROUTE=transformers."
        )
    if options.get("apply_router_weight_on_input"):  # vLLM allows one expert for each token then
        x, weights = x * weights.to(x.dtype), weights.new_ones(weights.shape)
    return mix(x, w1, w2, weights, ids)
