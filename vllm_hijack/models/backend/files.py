"""Read safetensors files without keeping them in memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from safetensors import safe_open

#: Bytes read through one mapping of a file. What was read stays resident until it is closed.
_MAPPED = 1 << 24


def read(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(path, framework="pt") as file:
        names = file.keys()[::-1]
    while names:
        with safe_open(path, framework="pt") as file:
            size = 0
            while names and size < _MAPPED:
                tensor = file.get_tensor(names[-1])
                size += tensor.nbytes
                yield names.pop(), tensor
