"""vLLM's LoRA kernel interface, over `ops.lora`."""

from __future__ import annotations

from typing import Any

import torch

from vllm_hijack.ops.lora import add_products_, group_rows


class PortableLora:
    """Goes before vLLM's `PunicaWrapper`. Weights are `[adapters, 1, out, in]`."""

    token_lora_indices: torch.Tensor
    sampler_indices: torch.Tensor
    _group_rows: Any = staticmethod(group_rows)
    _add_products_: Any = staticmethod(add_products_)

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)  # type: ignore[misc]
        self._tokens = self._group_rows(self.token_lora_indices)

    def add_shrink(
        self, y: torch.Tensor, x: torch.Tensor, w_t_all: torch.Tensor, scale: float
    ) -> None:
        self._add_products_(y, x, w_t_all[:, 0], self._tokens, scale)

    def add_expand(
        self, y: torch.Tensor, x: torch.Tensor, w_t_all: torch.Tensor, add_input: bool = True
    ) -> None:
        self.add_expand_slice(y, x, w_t_all, 0, w_t_all.shape[-2], add_input)

    def add_expand_slice(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        w_t_all: torch.Tensor,
        y_offset: int,
        y_slice_size: int,
        add_input: bool = True,
    ) -> None:
        part = y.narrow(1, y_offset, y_slice_size)
        if not add_input:
            part.zero_()
        self._add_products_(part, x, w_t_all[:, 0], self._tokens)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        wa_t_all: torch.Tensor,
        wb_t_all: torch.Tensor,
        scale: float,
    ) -> None:
        rows = self._group_rows(self.sampler_indices)
        low = x.new_zeros(len(x), wa_t_all.shape[-2], dtype=torch.float32)
        self._add_products_(low, x, wa_t_all[:, 0], rows, scale)
        width = min(y.shape[-1], wb_t_all.shape[-2])  # each is padded in its own way
        self._add_products_(y[:, :width], low, wb_t_all[:, 0, :width], rows)
