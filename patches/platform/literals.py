"""Code of vLLM's that is device-neutral but for the word "cuda"."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around


@around(
    "platform.cuda_literals",
    (
        "vllm.worker.model_runner.GPUModelRunnerBase.load_model",
        "vllm.multimodal.registry.MultiModalRegistry.map_input",
        "vllm.lora.punica.convert_mapping",
        "vllm.spec_decode.spec_decode_worker.SpecDecodeWorker.init_device",
    ),
    how="decorate",
    expect=("(self)", "(self, model_config, ...)", "(mapping, ...)"),
    needs=Capability.PORTABLE_RUNTIME,
    required=True,
)
def cuda_literals(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Put on the profile's device what some models, LoRA and speculation put on "cuda"."""
    from vllm_hijack.runtime.redirect import CudaRedirect

    with CudaRedirect():
        return original(*args, **kwargs)
