"""How much memory seeing takes, so that the cache leaves it free."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_hijack.core.capability import Capability
from vllm_hijack.layer import active_profile
from vllm_hijack.models.vision.plan import MOST_TOKENS, Cost, Vision
from vllm_hijack.models.vision.processor import Processor

#: Images that take no more than this are allowed, whatever the processor's usual settings.
_LEAST_BYTES = 1 << 30
_VAST = ((8192, 8192), (6144, 8192), (4096, 8192), (2048, 8192))


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within this held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.most, self._held = 0, dict[int, int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = {own.data_ptr() for own in _storages((args, kwargs))}
        for storage in _storages(result):
            if (address := storage.data_ptr()) not in given:
                self._held[address] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, address, 0)
        self.most = max(self.most, sum(self._held.values()))
        return result


def _storages(tree: Any) -> list[Any]:
    return [own.untyped_storage() for own in tree_leaves(tree) if isinstance(own, Tensor)]


def of(
    vision: Vision,
    processor: Processor,
    settings: Mapping[str, Any],
    peak: int,
    rows: Tensor,
    model_config: Any,
) -> Cost:
    """`peak` is what making these `rows` took in float32. It grows with their number."""
    size, count = model_config.dtype.itemsize, rows.shape[1]
    widened = active_profile().supports(Capability.WIDENED_LINEAR)
    each = max(peak * (4 if widened else size) // (4 * count), 1)
    # A video has as many frames as it is given.
    most = MOST_TOKENS if "video" in vision.markers else max(count, _largest(processor, settings))
    most = min(max(most, _LEAST_BYTES // each), MOST_TOKENS, model_config.max_model_len)
    return Cost(most, most * each + MOST_TOKENS * rows[:, 0].numel() * size)


def _largest(processor: Processor, settings: Mapping[str, Any]) -> int:
    with suppress(Exception):  # not every processor can say, and some fail to
        found = processor.hf._get_num_multimodal_tokens(image_sizes=_VAST, **settings)
        return int(max(found["num_image_tokens"]))
    return MOST_TOKENS
