"""Process groups for the portable worker. vLLM needs them even in a single process."""

from __future__ import annotations

from typing import Any

import torch.distributed

from vllm_hijack import layer
from vllm_hijack.core.settings import exported

from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment


def join(worker: Any) -> None:
    """Make this worker a member of its engine's groups."""
    parallel = worker.parallel_config
    backend = layer.active_profile().device.distributed_backend
    # gloo listens even in a group of one, and by default on the machine's public address.
    with exported({"GLOO_SOCKET_IFNAME": "lo"}):
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        init_distributed_environment(
            parallel.world_size,
            worker.rank,
            worker.distributed_init_method,
            worker.local_rank,
            backend,
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
