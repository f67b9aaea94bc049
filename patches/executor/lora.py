"""LoRA adapters."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch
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
    """Apply adapters with PyTorch ops. vLLM's are Triton kernels."""
    from vllm_hijack.runtime.lora import PortableLora

    class PunicaWrapper(PortableLora, original):
        pass

    return PunicaWrapper


@patch(
    "executor.lora_scales",
    "vllm.lora.worker_manager.WorkerLoRAManager._load_adapter",
    expect="(self, lora_request)",
    needs=Capability.LORA,
)
def lora_scales(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Honour `use_rslora`, `rank_pattern` and `alpha_pattern`, which vLLM silently ignores."""
    from vllm_hijack.runtime import adapters

    from vllm.lora.utils import get_adapter_absolute_path

    request = args[0] if args else kwargs["lora_request"]
    config = adapters.read_config(get_adapter_absolute_path(request.lora_path))
    adapter = wrapped(*args, **kwargs)
    adapters.rescale(adapter, config)
    if adapter.rank > instance.lora_config.max_lora_rank:
        raise UnsupportedError(
            f"The adapter {request.lora_path} has a module of rank {adapter.rank}. Raise "
            "max_lora_rank to that or more."
        )
    return adapter


@patch(
    "executor.lora_prefixes",
    block_manager("_allocate_sequence"),
    expect="(self, seq)",
    needs=(Capability.LORA, Capability.PREFIX_CACHING),
)
def lora_prefixes(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep adapters from sharing cached prefixes. The v2 block manager hashes the tokens alone."""
    import wrapt

    sequence = args[0] if args else kwargs["seq"]
    if not (instance.enable_caching and sequence.lora_int_id):
        return wrapped(sequence)

    class Marked(wrapt.ObjectProxy):
        # Blocks only count and hash their tokens, and each hash includes the one before it.
        def get_token_ids(self) -> list[int]:
            first, *rest = sequence.get_token_ids()
            return [first + (sequence.lora_int_id << 32), *rest]

    return wrapped(Marked(sequence))
