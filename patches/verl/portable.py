"""verl's rollout on the portable runtime. verl's own worker takes CUDA and NCCL for granted."""

from __future__ import annotations

import pkgutil
from typing import Any

from vllm_hijack import Capability, around, layer
from vllm_hijack.compat import registry
from vllm_hijack_patches.verl.sync import ENGINE, WORKER

_MANAGER = "verl.workers.sharding_manager.fsdp_vllm.FSDPVLLMShardingManager"


@around(
    "verl.portable",
    f"{ENGINE}.llm_engine_sp.LLMEngine._get_executor_cls",
    needs=Capability.PORTABLE_RUNTIME,
    requires="executor.init_device",
    outside="verl.fresh_prefixes",
)
def portable(original: Any, cls: type, engine_config: Any) -> type:
    """Run verl's rollout on the profile's device, such as a CPU."""
    static = layer.active_profile().supports(Capability.STATIC_SHAPES)
    if registry.builds_torch_model(engine_config) and not static:
        engine_config.device_config.device_type = "cuda"  # for two assertions, until `start`
    return original(cls, engine_config)


@portable.also(f"{ENGINE}.llm_engine_sp.LLMEngine.__init__")
def start(original: Any, self: Any, model: Any, tokenizer: Any, *args: Any, **parts: Any) -> None:
    if config := parts.get("device_config"):
        config.device_type = config.device.type
    original(self, model, tokenizer, *args, **parts)


@portable.also(f"{WORKER}.determine_num_available_blocks")
def count_blocks(original: Any, self: Any) -> tuple[int, int]:
    if layer.active_profile().supports(Capability.CUDA_RUNTIME):
        return original(self)
    import torch

    from vllm.distributed import get_tp_group
    from vllm.worker.worker import Worker

    # Each rank has a scheduler, and all must make the same choices.
    counts = torch.tensor(Worker.determine_num_available_blocks(self))
    torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MIN, get_tp_group().cpu_group)
    return int(counts[0]), int(counts[1])


@portable.also((f"{ENGINE}.model_runner.ModelRunner.load_model", f"{WORKER}.sync_model_weights"))
def on_own_device(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm_hijack.runtime.redirect import CudaRedirect

    with CudaRedirect():
        original(self, *args, **kwargs)


@portable.also([f"{_MANAGER}.{name}" for name in ("__init__", "__enter__", "__exit__")])
def own_generator(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm_hijack.runtime.redirect import cuda_generator_redirected

    with cuda_generator_redirected():
        original(self, *args, **kwargs)


@around(
    "verl.init_device",
    f"{WORKER}.init_device",
    how="replace",
    expect="3bd7bbbbade1",
    needs=Capability.PORTABLE_RUNTIME,
    requires="verl.portable",
)
def init_device(original: Any, self: Any) -> None:
    """Start verl's worker as the portable one, in verl's groups: a world holds several engines."""
    from vllm.distributed import init_distributed_environment
    from vllm.worker.worker import Worker

    parallel, backend = self.parallel_config, layer.active_profile().device.distributed_backend
    init_distributed_environment(
        parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, backend
    )
    make_groups = pkgutil.resolve_name(f"{ENGINE}.parallel_state:ensure_model_parallel_initialized")
    make_groups(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    Worker.init_device(self)
