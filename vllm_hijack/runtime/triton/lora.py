"""vLLM's LoRA kernel interface, over `ops.triton.grouped`."""

from __future__ import annotations

from typing import Any

import torch

from vllm_hijack.ops.triton import grouped
from vllm_hijack.runtime.lora import PortableLora


class TritonLora(PortableLora):
    _add_products_ = staticmethod(grouped.add_products_)
    _token_lora_indices: torch.Tensor
    _buffers: grouped.Groups | None = None

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[Any], *args: Any, **kwargs: Any
    ) -> None:
        self._slots = len(lora_index_to_id)
        super().update_metadata(mapping, lora_index_to_id, *args, **kwargs)
        # A graph holds the addresses that it was captured with.
        order, bounds = self._tokens
        if self._buffers is None:
            self._buffers = grouped.Groups(torch.empty_like(self._token_lora_indices), bounds)
        self._buffers.order[: len(order)].copy_(order)
        self._buffers.bounds.copy_(bounds)
        self._tokens = self._buffers

    def _group_rows(self, adapters: torch.Tensor) -> Any:
        return grouped.group_rows(adapters, self._slots)
