"""vLLM's full executor, on the profile's device."""

from __future__ import annotations

import importlib
from typing import Any

from vllm_hijack import layer
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.log import logger

from vllm.executor.gpu_executor import GPUExecutor, GPUExecutorAsync


class PortableExecutor(GPUExecutor):
    def _init_executor(self) -> None:
        plan = layer.active_plan()
        logger.info(
            "vllm_hijack runs vLLM %s on %s with the profile %s and %d patches",
            plan.release,
            self.device_config.device,
            plan.profile.name,
            len(plan.selected),
        )
        # Otherwise the runner would capture CUDA graphs.
        self.model_config.enforce_eager = True
        super()._init_executor()

    def _get_worker_kwargs(
        self, local_rank: int = 0, rank: int = 0, distributed_init_method: str | None = None
    ) -> dict[str, Any]:
        # With no method given, vLLM would ask the network for this machine's address.
        return super()._get_worker_kwargs(local_rank, rank, distributed_init_method or "unused")

    def _get_worker_module_and_class(self) -> tuple[str, str, Any]:
        profile = layer.active_profile()
        if not profile.device.worker:
            return super()._get_worker_module_and_class()
        module, _, name = profile.device.worker.rpartition(".")
        try:
            getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"The profile {profile.name} names the worker {profile.device.worker}, which "
                f"can't be loaded: {error}. Install its pack, or mend the name."
            ) from error
        return module, name, None


class PortableExecutorAsync(PortableExecutor, GPUExecutorAsync):
    pass


def executor_class(config: Any, asynchronous: bool) -> type:
    """The executor for an engine's config."""
    return PortableExecutorAsync if asynchronous else PortableExecutor
