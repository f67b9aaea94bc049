"""Every architecture that the Transformers backend runs on the paged cache, on FlashAttention."""

import json

import pytest

from support.causal_lms import FORCED, save_causal_lm
from support.gpu import on_gpu
from support.on_gpu import SWEEP, assert_right, run_each, selected
from support.process import ROOT, fresh

pytestmark = pytest.mark.skipif(not SWEEP, reason="set TEST_GPU_SWEEP=1")
_ROWS = json.loads((ROOT / "docs/data/sweep.json").read_text())["models"]
PAGED = [row["model_type"] for row in _ROWS if row["backend"]["path"] == "paged"]
# transformers can't run these in float16.
DTYPES = dict.fromkeys(PAGED, "float16")
DTYPES.update(dict.fromkeys(("apertus", "gemma3", "gemma3_text"), "bfloat16"))


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    names = selected(request, PAGED)
    return {name: save_causal_lm(tmp_path_factory.mktemp(name), name) for name in names}


@pytest.fixture(scope="module")
def results(folders):
    cases = {
        name: {"model": own, "dtype": DTYPES[name], "counted": None}
        for name, own in folders.items()
    }
    return fresh(run_each, cases, env=on_gpu(**FORCED), timeout=7200)


@pytest.mark.parametrize("run", PAGED)
def test_it_matches_transformers(folders, results, run):
    assert_right(folders[run], results[run], DTYPES[run])
