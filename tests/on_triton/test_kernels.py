"""The Triton kernels against PyTorch, and compiled for real GPUs."""

import sys
from pathlib import Path

import pytest

from support.engines import attempt, outcome
from support.gpu import on_bare_gpu
from support.on_gpu import SWEEP
from support.process import fresh, python

KERNELS = ["decode", "prefill", "xformers_layout", "packed_qkv", "norm", "gate"]
KERNELS += ["experts", "adapters", "quantised"]
CASES = 200 if SWEEP else 20


def check_each():
    from support.triton_checks import CHECKS

    dtypes = ["float32", "float16"]
    return {name: attempt(check, "cuda", dtypes, CASES) for name, check in CHECKS.items()}


@pytest.fixture(scope="module")
def checked():
    """On the simulated GPU, where an address out of bounds is an error."""
    return fresh(check_each, env=on_bare_gpu("off"), timeout=3600)


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_agrees_with_pytorch(checked, kernel):
    assert list(checked) == KERNELS
    assert outcome(checked[kernel]) >= CASES


@pytest.mark.slow
def test_they_compile_for_a_v100_and_an_h100_with_this_environments_triton():
    # `test_bundle.py` has the other targets, on a later Triton.
    code = f"""
        from support.triton_targets import assert_they_fit
        assert_they_fit([70, 90], everything={SWEEP})
    """
    cache = Path(sys.prefix).with_name("triton-cache")
    assert "error" not in python(code, env={"TRITON_CACHE_DIR": cache}, timeout=7200).stderr
