"""Where vLLM's tokens differ with and without vllm_hijack, ask transformers. It runs alone."""

from __future__ import annotations

from typing import Any

import torch

from vllm_hijack.core import child
from vllm_hijack.verify.reference import load


@torch.no_grad()
def leads(engine: dict[str, Any], differences: list[dict[str, Any]]) -> dict[str, Any]:
    """At each, the logit of vllm_hijack's token less that of stock's."""
    model, found = load(engine, "float32"), []
    for own in differences:
        logits = model(torch.tensor([own["after"]]), use_cache=False).logits[0, -1]
        found.append((logits[own["on"]] - logits[own["off"]]).item())
    return {"leads": found}


if __name__ == "__main__":
    child.answer(leads)
