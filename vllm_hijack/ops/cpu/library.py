"""Find the compiled kernels, choose their instruction set, and lend them torch's threads.

They are a plain shared library, called through ctypes, so no version of Python or torch matters.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Callable

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.settings import ISA, one_of

INSTRUCTION_SETS = ("avx512", "avx2")
_EXTENSIONS, _PRODUCTS = ("vnni", "bf16"), ("floats", "pairs", "levels", "bytes")
_NAMES = ("attention", "embed", "gate", "layers", "linear", "mlp", "norm", "pick", "rotate")
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@dataclass(frozen=True)
class Choice:
    """The instruction set in use, or why there is none."""

    isa: str | None
    why: str = ""


@cache
def load() -> ctypes.CDLL:
    """Raises OSError if the library was not built, or can't be loaded."""
    for path in Path(__file__).parent.glob("_kernels*.so"):
        return ctypes.CDLL(str(path))
    raise OSError("they were not built. Install a C compiler, then vllm-hijack again")


def choose() -> Choice:
    asked = one_of(ISA, "auto", *INSTRUCTION_SETS, "none")
    if asked == "none":
        return Choice(None, f"{ISA} is none")
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return Choice(None, f"they are for x86-64, and this is {platform.machine()}")
    try:
        present = [isa for isa in INSTRUCTION_SETS if getattr(load(), f"has_{isa}")()]
    except OSError as error:
        return Choice(None, str(error))
    if asked == "auto":
        return Choice(present[0]) if present else Choice(None, "this processor lacks AVX2")
    if asked not in present:
        raise UnsupportedError(f"{ISA} is {asked}, which this processor lacks. Unset it.")
    return Choice(asked)


@cache
def entry_points() -> dict[str, Callable[[bytes, int], int]]:
    """By name, each kernel. There are none where `choose` finds no instruction set."""
    isa = choose().isa
    return bind(load(), isa) if isa else {}


def variants() -> list[str]:
    """The instruction set in use, and those of its extensions that are both built and present."""
    if not (isa := choose().isa):
        return []
    built = [f"{isa}_{name}" for name in _EXTENSIONS if addresses(load(), f"{isa}_{name}")]
    return [isa, *(name for name in built if getattr(load(), f"has_{name}")())]


@cache
def products() -> dict[str, int]:
    """By name, the address of each way to multiply. An extension's takes the plain one's place."""
    return {way: own for name in variants() for way, own in addresses(load(), name).items()}


def addresses(library: ctypes.CDLL, variant: str) -> dict[str, int]:
    found = {way: getattr(library, f"{variant}_{way}", None) for way in _PRODUCTS}
    return {way: ctypes.cast(f, ctypes.c_void_p).value or 0 for way, f in found.items() if f}


def bind(library: ctypes.CDLL, isa: str) -> dict[str, Callable[[bytes, int], int]]:
    """Call this after `import torch`. Without an OpenMP runtime, kernels take one thread."""
    # A preloaded runtime, such as Intel's, takes the place of the one that torch links.
    scopes = [ctypes.CDLL(None), ctypes.CDLL(sys.modules["torch._C"].__file__)]
    for scope in scopes:
        if all(hasattr(scope, name) for name in _OPENMP):
            found = (ctypes.cast(getattr(scope, name), ctypes.c_void_p) for name in _OPENMP)
            library.use_openmp((ctypes.c_void_p * len(_OPENMP))(*found))
            break
    return {name: getattr(library, f"{isa}_{name}") for name in _NAMES}
