"""`auto` takes the `triton` profile only where vLLM's own kernels don't run on a GPU."""

import pytest

from support.gpu import on_bare_gpu, on_gpu
from support.installs import add_fork, add_metadata
from support.process import python

_CHOOSE = """
    import vllm_hijack
    from vllm_hijack.core import detect
    detect._matches = lambda pattern, root: [{node!r}] * pattern.startswith({node!r}[:-1])
    print("chose", vllm_hijack.status().profile)
"""
B200 = "10.0"


def chosen(env, site, node="/dev/nvidia0"):
    """The profile and the log, where that is the only device node."""
    done = python(_CHOOSE.format(node=node), env=env, path=[site])
    return done.stdout.split("chose ")[-1].strip(), done.stderr


def test_a_working_deployment_stays_and_no_process_is_started_to_see(tmp_path):
    # A trial would fail here, so this shows that none is made.
    assert chosen(on_bare_gpu("auto"), tmp_path) == ("cuda", "")


def test_a_build_for_another_torch_than_its_label_names_stays(tmp_path):
    assert chosen(on_gpu("auto"), add_metadata(tmp_path, "torch", "2.11.0"))[0] == "cuda"


@pytest.mark.parametrize(
    ("torch", "node"), [("2.11.0", "/dev/nvidia0"), ("2.4.0+rocm6.1", "/dev/kfd")]
)
def test_kernels_that_cannot_load(tmp_path, torch, node):
    profile, log = chosen(on_bare_gpu("auto"), add_metadata(tmp_path, "torch", torch), node)
    assert profile == "triton"
    assert "auto chose the profile triton: vLLM's compiled kernels can't load beside torch" in log


def test_a_gpu_that_they_do_not_cover(tmp_path):
    profile, log = chosen(on_gpu("auto", B200), tmp_path)
    assert profile == "triton"
    assert "have no kernels for the Simulated GPU" in log


def test_python_files_alone_take_it_only_if_torch_has_a_gpu(tmp_path):
    profile, log = chosen(on_bare_gpu("auto"), add_fork(tmp_path))
    assert profile == "triton"
    assert "this vLLM has no compiled kernels" in log
    # A laptop's graphics chip must not take a deployment off its CPU.
    assert chosen({"VLLM_HIJACK_PROFILE": "auto"}, tmp_path, "/dev/kfd")[0] == "cpu"
