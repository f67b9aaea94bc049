"""What a worker does before its first step on the Triton kernels."""

from __future__ import annotations

from typing import Any

import torch

from vllm_hijack.checkpoint import rope
from vllm_hijack.compat import configs
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.log import logger
from vllm_hijack.runtime.device import is_host


def check_device(device: torch.device, dtype: torch.dtype) -> None:
    """Compile and run one kernel, so that a GPU that Triton can't drive is refused now."""
    old = not is_host(device) and torch.cuda.get_device_capability(device) < (8, 0)
    if old and dtype == torch.bfloat16:
        raise UnsupportedError(
            "This GPU has no bfloat16, which needs compute capability 8.0. Set dtype to float16."
        )
    try:
        from vllm_hijack.ops.triton import rowwise

        rowwise.gate(torch.ones(1, 2, dtype=dtype, device=device), "silu").item()
    except Exception as error:  # a compiler's or a driver's, which may be of any kind
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]
        raise UnsupportedError(
            f"Triton can't run a kernel on {device}: {cause}. It needs a C "
            "compiler and Python's headers, and must be 3.0 or later and know this GPU."
        ) from error


def can_capture(model_config: Any) -> bool:
    """False if each step has work on the host, which a graph would skip."""
    why = None
    if configs.is_encoder_decoder(model_config):
        why = "it has an encoder"
    elif model_config.max_model_len > (limit := rope.original_context(model_config.hf_text_config)):
        why = f"its rope follows each sequence's length. max_model_len={limit} would allow them"
    if why:
        logger.info("%s runs eagerly, without graphs: %s.", model_config.model, why)
    return why is None
