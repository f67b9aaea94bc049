"""What a layer may ask for and vLLM's attention backends for GPUs lack."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_hijack import Capability, around


@around(
    "attention.soft_cap",
    "vllm.attention.backends.xformers.XFormersBackend.get_impl_cls",
    needs=Capability.GPU_ATTENTION,
)
def soft_cap(original: Any) -> Any:
    """Cap the scores on the xformers backend too, which a T4, a V100 and float32 all take."""
    from vllm_hijack.runtime.gpu.layers import on_xformers

    return partial(on_xformers, original())
