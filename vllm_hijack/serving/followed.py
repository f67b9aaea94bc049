"""Apply masks of allowed tokens, which another thread or process makes ahead of each step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any, Callable

import numpy as np

Tokens = tuple[int, ...]


class Followed:
    """One request's logits processor. It applies the masks that were ordered for the step."""

    def __init__(self, order_one: Callable[[Tokens], Future[bytes]]) -> None:
        self._order_one = order_one
        self.masks: dict[Tokens, Future[bytes]] = {}

    def order(self, outputs: Collection[Tokens]) -> list[Future[bytes]]:
        new = {tokens: self._order_one(tokens) for tokens in {*outputs} - {*self.masks}}
        self.masks = {tokens: new.get(tokens) or self.masks[tokens] for tokens in outputs}
        return list(new.values())

    def __call__(self, output: Sequence[int], logits: Any) -> Any:
        import torch

        if (tokens := tuple(output)) not in self.masks:
            self.order([tokens])
        bits = np.frombuffer(self.masks[tokens].result(), np.uint8)
        allowed = torch.from_numpy(np.unpackbits(bits, count=len(logits)))
        return logits.masked_fill_(allowed.to(logits.device) == 0, -torch.inf)

    def __getstate__(self) -> dict[Tokens, bytes]:
        """A pipeline's last stage needs only this step's masks."""
        return {tokens: m.result() for tokens, m in self.masks.items() if not m.exception()}

    def __setstate__(self, masks: dict[Tokens, bytes]) -> None:
        self.masks = {tokens: Future() for tokens in masks}
        for tokens, mask in masks.items():
            self.masks[tokens].set_result(mask)
