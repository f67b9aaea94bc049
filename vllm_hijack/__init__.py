"""Versioned patches and hardware profiles for an unmodified vLLM.

Importing this package only arms an import finder. wrapt, the profile and the packs load when
vLLM is first imported, or at the first call of the API.
"""

import sys as _sys
from importlib import import_module as _import_module

from vllm_hijack.core.errors import HijackError, PatchError, ProfileError, UnsupportedError
from vllm_hijack.core.finder import FINDER as _FINDER

TYPE_CHECKING = False  # the typing module costs more to import than all the rest
if TYPE_CHECKING:
    from vllm_hijack.core.capability import Capability
    from vllm_hijack.core.record import around, patch
    from vllm_hijack.layer import apply, current_profile, status, undo

__all__ = [
    "Capability",
    "HijackError",
    "PatchError",
    "ProfileError",
    "UnsupportedError",
    "apply",
    "around",
    "current_profile",
    "patch",
    "status",
    "undo",
]

_HOMES = {"Capability": "core.capability", "around": "core.record", "patch": "core.record"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES.get(name, 'layer')}"), name)


def _start() -> None:
    _import_module(f"{__name__}.layer").start()


_FINDER.repair = lambda module: _import_module(f"{__name__}.layer").repair_import(module)
if "vllm" in _sys.modules:
    _start()
else:
    _FINDER.arm(_start)
