"""A native class, quantised as it loads. bitsandbytes is the real one, on its PyTorch kernels."""

import pytest

from support.gpu import on_gpu
from support.installs import beside
from support.native import QWEN3, save, variant
from support.on_gpu import assert_right, run_each
from support.process import fresh


def in_three_levels(tensors):
    """Weights that NF4 holds, so that transformers can judge. It needs the scales to vary."""
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = tensors[name].sign() * (tensors[name].abs() > 0.05) / 8
        tensors[name][::2] /= 2
    return tensors


@pytest.mark.slow
def test_each_rank_gets_its_own_part_of_each_weight(tmp_path):
    saved = save(tmp_path / "saved", QWEN3, head_dim=64, hidden_size=64, intermediate_size=128)
    model = variant(tmp_path / "model", saved, in_three_levels)
    case = dict.fromkeys(("quantization", "load_format"), "bitsandbytes")
    case.update(model=model, dtype="bfloat16", enforce_eager=True, tensor_parallel_size=2)
    site = beside("bitsandbytes", "--no-deps", "bitsandbytes==0.48.2")
    env = on_gpu(BNB_CUDA_VERSION="0")  # which names no compiled library
    results = fresh(run_each, {"two": {**case, "counted": None}}, env=env, path=[site])
    assert_right(model, results["two"], "bfloat16")
