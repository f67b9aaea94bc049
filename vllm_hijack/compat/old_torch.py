"""Run transformers 5 on a torch before 2.6, by lending it the few names that it needs.

Other packages probe torch for such names. So transformers' modules get an `__import__` of their
own, which hands them views of torch's modules, and torch itself gains no name.
"""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm_hijack.compat.dependencies import TORCH_FOR_5, is_at

_MOVED = ("torch.distributed.tensor", "torch.distributed._tensor")
_FLEX = "torch.nn.attention.flex_attention"
_PERSISTENT = "_lent_as_persistent_buffer"


@contextmanager
def lending(module: ModuleType) -> Iterator[None]:
    """What surrounds the running of one of transformers' modules."""
    vars(module)["__builtins__"] = _builtins()
    yield
    if module.__name__ == "transformers.utils.import_utils":
        # Only this gate opens. All that asks for torch's version gets the real one.
        vars(module)["is_torch_available"] = opened = cache(lambda: True)
        module.BACKENDS_MAPPING["torch"] = opened, *module.BACKENDS_MAPPING["torch"][1:]
    if module.__name__ == "transformers.integrations.sdpa_attention" and is_at("torch", "<2.5"):
        vars(module)["use_gqa_in_sdpa"] = lambda *_: False  # so it repeats grouped keys by itself


def is_lent() -> bool:
    """Whether transformers was imported with these names."""
    return getattr(sys.modules.get("transformers.utils"), "__builtins__", None) is _builtins()


@contextmanager
def for_other_code() -> Iterator[None]:
    """Lend `nn.Buffer` to a checkpoint's own code too, while it builds its model."""
    from torch import nn

    lacks = is_lent() and not hasattr(nn, "Buffer")
    with mock.patch.object(nn, "Buffer", _buffer_class(), create=True) if lacks else nullcontext():
        yield


def any_mask_rule() -> Any:
    """Let transformers 4 add a model's own rule to a mask. It asks for torch 2.6 to run any such.

    That is for rules that look tensors up under `vmap`, which those of text encoders don't.
    """
    masks, gate = (
        sys.modules.get("transformers.masking_utils"),
        "_is_torch_greater_or_equal_than_2_6",
    )
    return nullcontext() if getattr(masks, gate, True) else mock.patch.object(masks, gate, True)


@cache
def _builtins() -> dict[str, Any]:
    return {**vars(builtins), "__import__": _import}


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if level or name.partition(".")[0] != "torch":
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = _module(name)
    return module if fromlist else _module("torch")


@cache
def _module(name: str) -> ModuleType:
    if name.startswith(_MOVED[0]) and not hasattr(importlib.import_module(_MOVED[0]), "DTensor"):
        real = importlib.import_module(name.replace(*_MOVED))
    elif name == _FLEX and not importlib.util.find_spec(name):
        real = ModuleType(name)
    else:
        real = importlib.import_module(name)
    lent = {key: make() for key, make in _LACKING.get(name, {}).items() if key not in vars(real)}
    lent.update({key: _module(f"{name}.{key}") for key in _LEADS_ON.get(name, ())})
    return _view(real, lent) if lent else real


def _view(real: ModuleType, lent: dict[str, Any]) -> ModuleType:
    class View(ModuleType):
        def __getattribute__(self, key: str) -> Any:
            return lent[key] if key in lent else getattr(real, key)

        def __setattr__(self, key: str, value: Any) -> None:
            setattr(real, key, value)

    return View(real.__name__)


@cache
def _buffer_class() -> Any:
    """A tensor that is assigned to a module as this becomes its buffer. Others are not touched."""
    from torch import Tensor, nn

    assign = nn.Module.__setattr__

    @wraps(assign)
    def __setattr__(self: Any, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and _PERSISTENT in vars(value):
            self.register_buffer(name, value, vars(value).pop(_PERSISTENT))
        else:
            assign(self, name, value)

    def buffer(data: Tensor, *, persistent: bool = True) -> Tensor:
        own = data.detach()
        vars(own)[_PERSISTENT] = persistent
        return own

    nn.Module.__setattr__ = __setattr__  # type: ignore[method-assign]
    return buffer


def _accelerator() -> Any:
    from torch import cuda, device

    return SimpleNamespace(
        is_available=cuda.is_available,
        current_accelerator=lambda: device("cuda") if cuda.device_count() else None,
    )


def _unusable() -> type:
    class Unusable:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"This part of transformers needs torch {TORCH_FOR_5}.")

    return Unusable


#: By module: what makes each name that an older torch may lack.
_LACKING: dict[str, dict[str, Any]] = {
    "torch": {"accelerator": _accelerator},
    "torch.nn": {"Buffer": _buffer_class},
    "torch.compiler": {"is_exporting": lambda: lambda: False},
    "torch._dynamo._trace_wrapped_higher_order_op": {
        "TransformGetItemToIndex": lambda: nullcontext
    },
    # These are imported wherever transformers is, and used only to train or for flex attention.
    "torch.distributed.fsdp": dict.fromkeys(
        ("CPUOffloadPolicy", "MixedPrecisionPolicy"), _unusable
    ),
    f"{_MOVED[0]}.placement_types": {"_StridedShard": _unusable},
    _FLEX: {
        **dict.fromkeys(("BlockMask", "create_block_mask", "flex_attention"), _unusable),
        "_DEFAULT_SPARSE_BLOCK_SIZE": lambda: 128,
    },
}
#: By module: those within it that are reached as its attributes, and must be views as well.
_LEADS_ON = {"torch": ("nn", "compiler")}
