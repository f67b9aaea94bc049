"""Choose the instruction set that the native kernels run on, and draw tensors for them."""

import ctypes
import os
import platform
import sys
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from hypothesis import strategies as st

from support.process import run
from vllm_hijack.ops.cpu import library, tuning

SOURCES = Path(library.__file__).with_name("src")
#: Set by scripts/test-sanitised, so that the kernels are compiled with these.
FLAGS = os.environ.get("TEST_KERNEL_FLAGS", "").split()
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])

only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are x86-64's")


#: Each instruction set, and each of its extensions.
VARIANTS = (*library.INSTRUCTION_SETS, "avx2_vnni", "avx512_vnni", "avx512_bf16")


@cache
def _library(variant):
    """The installed one, if this processor has the instructions. Otherwise they are simulated."""
    built = library.load()
    present = getattr(built, f"has_{variant}")()
    if present and not FLAGS:
        return built
    header = Path(__file__).with_name("simulated.h")
    options = ["-O1", "-fwrapv", "-fPIC", "-shared", "-w", *FLAGS]
    texts = b"".join(own.read_bytes() for own in (header, *sorted(SOURCES.iterdir())))
    version = sha256(repr((options, present)).encode() + texts).hexdigest()[:16]
    path = Path(sys.prefix).with_name("kernels") / f"{variant}-{version}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            sources = *["-include", header] * (not present), SOURCES / f"{variant}.c"
            run("cc", *options, *sources, SOURCES / "library.c", "-lm", "-o", f"{path}.new")
            os.replace(f"{path}.new", path)
    return ctypes.CDLL(str(path))


@contextmanager
def running_on(variant, threads):
    before, (isa, _, extension) = torch.get_num_threads(), variant.partition("_")
    entry_points, products = library.bind(_library(isa), isa), library.addresses(_library(isa), isa)
    if extension:
        products.update(library.addresses(_library(variant), variant))
    torch.set_num_threads(threads)
    try:
        with (
            mock.patch.object(library, "entry_points", return_value=entry_points),
            mock.patch.object(library, "products", return_value=products),
            mock.patch.object(
                tuning, "tuned", return_value=tuning.Tuning(pairs="pairs" in products)
            ),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def near(*edges):
    """Small sizes, and those on either side of the kernels' own."""
    return st.integers(1, 40) | st.sampled_from([n + d for n in edges for d in (-1, 0, 1)])


def matrix(draw, *shape, dtype=None, dense=False):
    """Random numbers. The rows may lie apart, among NaNs that a stray read would pick up."""
    before, after = (0, 0) if dense else draw(st.sampled_from([(0, 0), (1, 2), (0, 16)]))
    whole = torch.full((*shape[:-1], before + shape[-1] + after), torch.nan)
    own = whole.to(dtype or draw(DTYPES)).narrow(-1, before, shape[-1])
    return own.copy_(torch.randn(shape))


def assert_rounded(result, exact, slack=2e-5):
    """As near to the exact result as its dtype allows, given float32 sums."""
    scale = exact.abs().max().item() if exact.numel() else 0
    rounding = torch.finfo(result.dtype).eps / 2
    torch.testing.assert_close(
        result.double(), exact.double(), rtol=rounding, atol=slack * (scale + 1)
    )
