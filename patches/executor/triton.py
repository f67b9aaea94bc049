"""The Triton kernels, and what a GPU needs around them where none of vLLM's compiled code runs."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_hijack import Capability, around, layer, patch

_LAYERS, _WORKER = "vllm.model_executor.layers", "vllm.worker.worker.Worker"
_kernel = partial(patch, how="replace", needs=Capability.TRITON_KERNELS)


@_kernel(
    "executor.triton_norm",
    f"{_LAYERS}.layernorm.RMSNorm.forward_native",
    expect=("d338399f2bd6", "97fe37646780", "9e2848e0d690"),
    requires="executor.native_ops",
)
def triton_norm(original: Any) -> Any:
    """Add the residual and take the RMS norm in one kernel."""
    from vllm_hijack.runtime.triton import layers

    return layers.rms_norm(original)


@triton_norm.also(f"{_LAYERS}.layernorm.GemmaRMSNorm.forward_static", expect="24d9bfd57e44")
def triton_gemma_norm(original: Any) -> Any:
    from vllm_hijack.runtime.triton import layers

    return layers.gemma_norm(original)


@_kernel(
    "executor.triton_gate",
    [f"{_LAYERS}.activation.{name}.forward_native" for name in ("SiluAndMul", "GeluAndMul")],
    expect=("01d61a251c85", "d52eb75c0ba3"),
    requires="executor.native_ops",
)
def triton_gate(original: Any) -> Any:
    """Take a gated activation in one kernel."""
    from vllm_hijack.runtime.triton import layers

    return layers.gate(original)


@around(
    "executor.triton_gpt_oss",
    "vllm.worker.model_runner.GPUModelRunnerBase.load_model",
    needs=Capability.TRITON_KERNELS,
    outside="executor.image_steps",
)
def triton_gpt_oss(original: Any, self: Any) -> None:
    """Run only each token's own experts in gpt-oss. On a GPU, transformers runs all of them."""
    from vllm_hijack.models.backend import experts

    original(self)
    experts.fuse(self.model)


@around(
    "executor.triton_start",
    f"{_WORKER}.init_device",
    needs=Capability.TRITON_KERNELS,
    requires="executor.init_device",
)
def triton_start(original: Any, self: Any) -> None:
    """Refuse a GPU or a dtype that Triton can't compile for, before any weight loads."""
    from vllm_hijack.runtime.triton.worker import check_device

    original(self)
    check_device(self.device, self.model_config.dtype)


@around(
    "executor.graphs",
    f"{_WORKER}.init_device",
    needs=Capability.TRITON_KERNELS,
    requires=("executor.init_device", "attention.triton_backend"),
    outside="executor.triton_start",
)
def graphs(original: Any, self: Any) -> None:
    """Let vLLM capture decode steps in graphs. On the host, such a step is padded but run anew."""
    from vllm_hijack.runtime.triton.worker import can_capture

    eager = self.model_config.enforce_eager
    original(self)
    self.model_config.enforce_eager = eager or not can_capture(self.model_config)


@graphs.also("vllm.worker.model_runner.GPUModelRunnerBase.capture_model")
def capture_model(original: Any, self: Any, kv_caches: Any) -> None:
    if layer.active_profile().supports(Capability.CUDA_RUNTIME):
        return original(self, kv_caches)
    for runners in self.graph_runners:
        runners.update(dict.fromkeys(range(self.max_batchsize_to_capture + 1), self.model))


@around(
    "executor.graph_outputs",
    "vllm.utils.weak_ref_tensor",
    how="replace",
    expect="(tensor)",
    since="0.6.4",
    needs=Capability.CUDA_RUNTIME,
    required=True,
)
def graph_outputs(original: Any, tensor: Any) -> Any:
    """Keep each graph's output as it is. vLLM's way to share their memory is compiled."""
    return tensor


@around(
    "executor.gpu_worker",
    f"{_WORKER}.init_device",
    needs=Capability.CUDA_RUNTIME,
    requires="executor.init_device",
    outside="executor.graphs",
    supersedes=("executor.cache_size", "requests.take_turns", "serving.long_steps"),
)
def gpu_worker(original: Any, self: Any) -> None:
    """Size the KV cache as vLLM does on a GPU, by the memory that a full batch takes.

    The patches for devices whose steps take long are left out too.
    """
    import gc

    import torch

    from vllm_hijack.compat import executors

    original(self)
    gc.collect()
    torch.cuda.empty_cache()
    executors.note_memory_before_loading(self)
