"""Time the qkv split plus rotary embedding: stock vLLM's PyTorch path against the packed one.

Rounds alternate between the two, so that noise falls on both. Run it on an idle machine.
"""

from __future__ import annotations

import statistics
import timeit

import torch

from vllm_hijack.runtime.packed_qkv import split_and_rotate

from vllm.model_executor.layers.rotary_embedding import get_rope

# Heads, key heads and head size.
SHAPES = {"SmolLM2-135M": (9, 3, 64), "Llama-3-8B": (32, 8, 128)}
ROUNDS = 21


def measure(shape: tuple[int, int, int], tokens: int, dtype: torch.dtype) -> list[float]:
    """Median microseconds a call, stock and packed."""
    heads, kv_heads, head_size = shape
    q_size, kv_size = heads * head_size, kv_heads * head_size
    rotary = get_rope(head_size, head_size, 4096, 10000, dtype=dtype)
    qkv = torch.randn(tokens, q_size + 2 * kv_size).to(dtype)
    positions = torch.arange(tokens)

    def stock() -> None:
        q, k, _ = qkv.split([q_size, kv_size, kv_size], dim=-1)
        rotary.forward_native(positions, q, k)

    def packed() -> None:
        split_and_rotate(qkv, positions, rotary, q_size, kv_size)

    calls = max(200 // tokens, 10)
    rounds = [[timeit.timeit(f, number=calls) for f in (stock, packed)] for _ in range(ROUNDS)]
    return [statistics.median(times) / calls * 1e6 for times in zip(*rounds)]


@torch.inference_mode()
def main() -> None:
    print("| Shape | dtype | Tokens | Stock, µs | Packed, µs | Ratio |\n|---|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        for dtype in ("float32", "bfloat16"):
            for tokens in (1, 16, 512):
                stock, packed = measure(shape, tokens, getattr(torch, dtype))
                figures = f"{stock:.0f} | {packed:.0f} | {stock / packed:.1f}"
                print(f"| {name} | {dtype} | {tokens} | {figures} |")


if __name__ == "__main__":
    main()
