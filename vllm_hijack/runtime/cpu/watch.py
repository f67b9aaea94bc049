"""A cheap look at whether some modules have changed since they were fused."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, getitem
from typing import Any

from torch import Tensor, nn

GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)
_EXTENT = attrgetter("nbytes", "dtype")


class Watch:
    """It holds no tensor, so a trainer can still free or replace the weights."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        parts: list[Any] = [part for module in modules for part in module.modules()]
        within = [part for module in modules for part in list(module.modules())[1:]]
        #: Those that a fused module would skip. Its own run either way.
        self.hooks = [h for p in within for h in (p._forward_hooks, p._forward_pre_hooks)]
        self.hooks += GLOBAL_HOOKS
        self._children = [part._modules for part in parts if part._modules]
        homes = [home for part in parts for home in (part._parameters, part._buffers)]
        places = [(home, name) for home in homes for name in home if home[name] is not None]
        self._homes, self._names = [home for home, _ in places], [name for _, name in places]
        self._seen = [dict(own) for own in self._children], self._addresses()

    def _addresses(self) -> tuple[list[int], list[Any]]:
        tensors: Any = list(map(getitem, self._homes, self._names))
        return list(map(Tensor.data_ptr, tensors)), list(map(_EXTENT, tensors))

    def is_current(self) -> bool:
        try:
            return self._seen == (self._children, self._addresses())
        except (KeyError, TypeError):  # a tensor has been taken away
            return False
