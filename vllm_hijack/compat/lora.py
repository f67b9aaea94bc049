"""vLLM's adapters: how it names their modules, and the interface of its kernels."""

from __future__ import annotations

import inspect
from typing import Any


def name_in(model: Any, module: str) -> str:
    """vLLM's name for an adapter's module. From 0.6.6 a class may rename it, as it does weights."""
    from vllm.lora.utils import parse_fine_tuned_lora_name as parse

    mapper = getattr(model, "hf_to_vllm_mapper", None)
    if not (mapper and "weights_mapper" in inspect.signature(parse).parameters):
        return module
    return (mapper._map_name(f"{module}.") or module).removesuffix(".")


class InSlices:
    """Goes before a class with 0.6.2's kernels. Those of 0.6.5 take all of a layer's slices."""

    token_lora_indices: Any
    _apply_bias: Any
    add_expand_slice: Any

    def add_shrink(self, y: Any, x: Any, lora_a_stacked: Any, scale: float, **_: Any) -> None:
        for low, weights in zip(y, lora_a_stacked):
            super().add_shrink(low, x.view(-1, x.shape[-1]), weights, scale)  # type: ignore[misc]

    def add_expand(
        self,
        y: Any,
        x: Any,
        lora_b_stacked: Any,
        lora_bias_stacked: Any,
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        rows = y.view(-1, y.shape[-1])
        if lora_bias_stacked is not None:
            self._apply_bias(self.token_lora_indices, rows, output_slices, lora_bias_stacked)
        for low, weights, width in zip(x, lora_b_stacked, output_slices):
            self.add_expand_slice(rows, low, weights, offset_start, width, add_inputs)
            offset_start += width

    def add_lora_embedding(self, y: Any, x: Any, lora_b_stacked: Any, **options: Any) -> None:
        self.add_expand(y, [x], [lora_b_stacked], None, lora_b_stacked.shape[2:3], **options)

    def add_lora_linear(
        self,
        y: Any,
        x: Any,
        lora_a_stacked: Any,
        lora_b_stacked: Any,
        lora_bias_stacked: Any,
        scale: float,
        output_slices: tuple[int, ...],
        **_: Any,
    ) -> None:
        import torch

        shape = len(output_slices), x.shape[:-1].numel(), lora_b_stacked[0].shape[-1]
        low = x.new_zeros(shape, dtype=torch.float32)
        self.add_shrink(low, x, lora_a_stacked, scale)
        self.add_expand(y, low, lora_b_stacked, lora_bias_stacked, output_slices)


def applies_rslora() -> bool:
    """Whether vLLM itself scales an adapter that has `use_rslora` by the root of its rank."""
    from vllm.lora import lora

    return hasattr(getattr(lora, "PEFTHelper", None), "vllm_lora_scaling_factor")
