"""What the formats share: forms of floats and bytes, and scales that are powers of two."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_hijack.ops.quantised import Form

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
#: E2M1. Its levels are twice its values, so that they are whole, and a scale is to be halved.
FP4 = Form(4, 12, tuple(12 + sign * level for sign in (1, -1) for level in _DOUBLED))
FP8, INT8 = Form(8, fp8=True), Form(8, 128)


def powers_of_two(exponents: Tensor, shift: int = 0) -> Tensor:
    """E8M0 scales, times `2**shift`. In bfloat16 they are exact."""
    powers = torch.exp2(exponents.double() + (shift - 127))
    return powers.masked_fill(exponents == 255, torch.nan).bfloat16()
