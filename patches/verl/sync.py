"""How verl updates, offloads and frees what its engine holds."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around
from vllm_hijack.runtime import prefixes

ENGINE = "verl.third_party.vllm.vllm_v_0_6_3"
WORKER = f"{ENGINE}.worker.Worker"


@around(
    "verl.dtensor",
    f"{ENGINE}.dtensor_weight_loaders.load_dtensor_weights",
    how="replace",
    expect="e14be66663cd",
    requires="training.updates",
)
def dtensor(original: Any, actor_weights: Any, vllm_model: Any) -> None:
    """Sync any model in the `dtensor` format, through its own `load_weights`.

    verl has a loader of its own for a few classes, by their names. That for GPT-2 loads nothing.
    """
    vllm_model.load_weights(actor_weights)
    vllm_model.cuda()  # verl has offloaded it


@around(
    "verl.fresh_prefixes",
    (f"{WORKER}.free_cache_engine", f"{WORKER}.sync_model_weights"),
    requires="training.fresh_prefixes",
)
def fresh_prefixes(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Empty the prefix cache when verl frees the KV cache, or syncs past `load_weights`."""
    original(self, *args, **kwargs)
    prefixes.outdate(self.cache_config)


@around("verl.captured_weights", f"{WORKER}.offload_model_weights")
def captured_weights(original: Any, self: Any) -> None:
    """Don't offload weights whose addresses CUDA graphs hold. They would come back elsewhere."""
    if self.model_config.enforce_eager:
        original(self)


@around("verl.outputs", f"{ENGINE}.arg_utils.EngineArgs.create_model_config")
def outputs(original: Any, self: Any) -> Any:
    """Process each step's outputs before the next step, with CUDA graphs too.

    vLLM would leave that to a callback which verl's worker never calls. Sequences then run past
    their end, until an assertion stops the engine.
    """
    config = original(self)
    config.use_async_output_proc = False
    return config
