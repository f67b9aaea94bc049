"""Run a kernel in Triton's interpreter.

`TRITON_INTERPRET=1` does that only if it was set before Triton was imported, and a program may
import torch or transformers, which import Triton, long before it imports vLLM.
"""

import threading
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime import JITFunction, interpreter

_lock = threading.Lock()  # the interpreter has one state for the whole process
_interpreted = cache(interpreter.InterpretedFunction)
_patch_tensor = interpreter._patch_lang_tensor


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn)(*args, **kwargs)


def with_scalars(tensor: Any, *scope: Any) -> None:
    """Its scalars are arrays of one element, of which numpy 2.4 no longer makes a loop's bound."""
    _patch_tensor(tensor, *scope)
    tensor.__index__ = lambda self: self.handle.data.item()


def run(kernel: Any, grid: tuple[int, ...], args: Any, constants: dict[str, Any]) -> None:
    with (
        _lock,
        mock.patch.object(JITFunction, "__call__", _call),
        mock.patch.object(interpreter, "_patch_lang_tensor", with_scalars),
        np.errstate(all="ignore"),  # as on a GPU, masked lanes may overflow
    ):
        _interpreted(kernel.fn)[grid](*args, **constants)
