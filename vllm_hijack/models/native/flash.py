"""vLLM's FlashAttention backend with a window for one layer.

The kernels take a window over a paged cache, but before 0.6.4 vLLM passes them none there. The
cache's layout and the step's metadata stay the backend's, so other layers run its own code.
"""

from __future__ import annotations

from typing import Any

import torch

from vllm import vllm_flash_attn as kernels
from vllm.attention import AttentionType
from vllm.attention.backends.flash_attn import FlashAttentionImpl


class WindowedFlashAttention(FlashAttentionImpl):
    def __init__(self, full: FlashAttentionImpl, window: int) -> None:
        self.__dict__.update(vars(full))
        self.sliding_window = (window - 1, 0)  # tokens before the query, and after it

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: Any,
        attn_metadata: Any,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        attn_type: AttentionType = AttentionType.DECODER,
    ) -> torch.Tensor:
        assert attn_type is AttentionType.DECODER
        query, key, value = (x.unflatten(-1, (-1, self.head_size)) for x in (query, key, value))
        if kv_cache is not None and not kv_cache.numel():  # as while vLLM measures memory
            kv_cache = None
        if kv_cache is not None:
            slots = attn_metadata.slot_mapping.flatten()
            torch.ops._C_cache_ops.reshape_and_cache_flash(
                key, value, kv_cache[0], kv_cache[1], slots, self.kv_cache_dtype, k_scale, v_scale
            )
        count, outputs = attn_metadata.num_prefill_tokens, []
        if step := attn_metadata.prefill_metadata:
            outputs.append(self._prefill(query[:count], key[:count], value[:count], kv_cache, step))
        if step := attn_metadata.decode_metadata:
            outputs.append(self._decode(query[count:], kv_cache, step))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1)

    def _prefill(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kv_cache: Any, step: Any
    ) -> torch.Tensor:
        # vLLM gives block tables only if a prompt may have begun in an earlier step.
        paged = kv_cache is not None and step.block_tables.numel() > 0
        return kernels.flash_attn_varlen_func(
            query,
            kv_cache[0] if paged else key,
            kv_cache[1] if paged else value,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.seq_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_prefill_seq_len,
            block_table=step.block_tables if paged else None,
            **self._options(),
        )

    def _decode(self, query: torch.Tensor, kv_cache: torch.Tensor, step: Any) -> torch.Tensor:
        if len(query) > len(step.seq_lens_tensor):  # speculation scores several tokens of each
            return kernels.flash_attn_varlen_func(
                query,
                kv_cache[0],
                kv_cache[1],
                cu_seqlens_q=step.query_start_loc,
                cu_seqlens_k=step.seq_start_loc,
                max_seqlen_q=step.max_decode_query_len,
                max_seqlen_k=step.max_decode_seq_len,
                block_table=step.block_tables,
                **self._options(),
            )
        # Lengths and tables stay on the device, so a CUDA graph can capture this.
        return kernels.flash_attn_with_kvcache(
            query[:, None],
            kv_cache[0],
            kv_cache[1],
            cache_seqlens=step.seq_lens_tensor,
            block_table=step.block_tables,
            **self._options(),
        )[:, 0]

    def _options(self) -> dict[str, Any]:
        return {
            "softmax_scale": self.scale,
            "causal": True,
            "window_size": self.sliding_window,
            "softcap": float(self.logits_soft_cap),
            "alibi_slopes": self.alibi_slopes,
        }
