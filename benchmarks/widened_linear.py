"""Time one bfloat16 projection of SmolLM2-135M: torch's own product against the widened one."""

from __future__ import annotations

import statistics
import timeit
from functools import partial

import torch

from vllm_hijack.ops.linear import widened_linear


def main() -> None:
    weight = torch.randn(3072, 576).bfloat16()
    print("| Tokens | torch, ms | Widened, ms |\n|---|---|---|")
    for tokens in (1, 16, 128):
        x = torch.randn(tokens, 576).bfloat16()
        calls = [partial(f, x, weight, None) for f in (torch.nn.functional.linear, widened_linear)]
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(21)]
        stock, widened = (statistics.median(times) * 1e3 for times in zip(*rounds))
        print(f"| {tokens} | {stock:.1f} | {widened:.1f} |")


if __name__ == "__main__":
    main()
