"""LoRA adapters."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around, layer, patch
from vllm_hijack.compat.targets import block_manager
from vllm_hijack.core.errors import UnsupportedError


@patch(
    "executor.lora_kernels",
    "vllm.lora.punica.PunicaWrapper",
    how="decorate",
    expect="(self, max_num_batched_tokens, max_batches, device)",
    needs=(Capability.PORTABLE_RUNTIME, Capability.LORA),
    required=True,
)
def lora_kernels(original: Any) -> type:
    """Apply adapters with PyTorch ops, or with our Triton kernel. vLLM's need an older Triton."""
    from vllm_hijack.runtime.lora import PortableLora

    class PunicaWrapper(PortableLora, original):
        pass

    if not layer.active_profile().supports(Capability.TRITON_KERNELS):
        return PunicaWrapper
    from vllm_hijack.runtime.triton.lora import TritonLora

    class TritonPunicaWrapper(TritonLora, original):
        pass

    return TritonPunicaWrapper


@around(
    "executor.lora_scales",
    "vllm.lora.worker_manager.WorkerLoRAManager._load_adapter",
    needs=Capability.LORA,
)
def lora_scales(original: Any, self: Any, lora_request: Any) -> Any:
    """Honour `use_rslora`, `rank_pattern` and `alpha_pattern`, which vLLM silently ignores."""
    from vllm_hijack.runtime import adapter_folders, adapters

    config = adapters.read_config(adapter_folders.find(lora_request.lora_path))
    adapter = original(self, lora_request)
    adapters.rescale(adapter, config)
    if adapter.rank > self.lora_config.max_lora_rank:
        raise UnsupportedError(
            f"The adapter {lora_request.lora_path} has a module of rank {adapter.rank}. "
            "Raise max_lora_rank to that or more."
        )
    return adapter


@around(
    "executor.lora_prefixes",
    block_manager("_allocate_sequence"),
    needs=(Capability.LORA, Capability.PREFIX_CACHING),
)
def lora_prefixes(original: Any, self: Any, seq: Any) -> Any:
    """Keep adapters from sharing cached prefixes. The v2 block manager hashes the tokens alone."""
    import wrapt

    if not (self.enable_caching and seq.lora_int_id):
        return original(self, seq)

    class Marked(wrapt.ObjectProxy):
        # Blocks only count and hash their tokens, and each hash includes the one before it.
        def get_token_ids(_) -> list[int]:
            first, *rest = seq.get_token_ids()
            return [first + (seq.lora_int_id << 32), *rest]

    return original(self, Marked(seq))
