"""Builds of vLLM as they are found, made from temporary copies of the real package."""

import shutil

import pytest

from support.engines import generate
from support.installs import add_fork, add_metadata
from support.process import cli, fresh, python, report
from support.reference import assert_matches
from support.releases import RELEASE, since

ANOTHER = "0.6.2" if since("0.6.3") else "0.6.4.post1"
OWN_FORWARD = (
    "model_executor/models/llama.py",
    "output, _ = self.o_proj(attn_output)",
    "self.ran_in_fork = True\n        output, _ = self.o_proj(attn_output)",
)


def selected(**options):
    planned = report("plan", "--profile", "cpu", **options)
    return {patch["id"] for patch in planned["patches"] if patch["selected"]}


@pytest.mark.parametrize(
    ("label", "misleads"),
    [
        (f"{RELEASE}+cpu", False),
        (f"{RELEASE}+neuron215", False),
        ("0.6.dev0+neuron215", True),
        ("dev", True),
        (ANOTHER, True),
        (f"{ANOTHER}+mlu0.4.1", True),
    ],
)
def test_the_code_decides_and_doctor_shows_both(tmp_path, label, misleads):
    add_metadata(tmp_path, "vllm", label)
    done = cli("doctor", "--quick", "--profile", "cpu", path=[tmp_path], check=True)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["vLLM's", "code", RELEASE] in rows
    assert ["vLLM's", "label", label] in rows
    assert (f"labelled {label}, but its code is that of {RELEASE}" in done.stdout) == misleads
    assert selected(path=[tmp_path]) == selected()


def test_a_fork_may_backport_a_file_and_drop_another(tmp_path):
    add_fork(tmp_path)
    for later in ("forward_context.py", "core/evictor.py", "entrypoints/utils.py"):
        (tmp_path / "vllm" / later).touch()
    (tmp_path / "vllm/compilation/backends.py").unlink()
    assert report("doctor", "--quick", path=[tmp_path])["release"] == RELEASE


def test_code_that_is_too_old_is_refused_whatever_its_label(tmp_path):
    add_metadata(add_fork(tmp_path), "vllm", "0.6.2")
    shutil.rmtree(tmp_path / "vllm/engine/multiprocessing")
    shutil.rmtree(tmp_path / "vllm/compilation")
    error = python("import vllm_hijack, vllm", path=[tmp_path], check=False).stderr
    assert "Found vLLM 0.6.2 at" in error
    assert "whose code is older than 0.6.2" in error
    assert "supports vLLM 0.6.2, 0.6.3" in error


def generate_in_fork(model):
    from support.engines import complete, make_llm

    import vllm

    llm = make_llm(model)
    result = complete(llm)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    return result, vllm.__file__, runner.model.model.layers[0].self_attn.ran_in_fork


def test_in_a_mislabelled_editable_fork_the_qkv_patch_steps_aside_and_the_rest_runs(tmp_path, tiny):
    add_fork(tmp_path, [OWN_FORWARD])
    (tmp_path / "vllm/_version.py").unlink()  # a checkout has none, and calls itself "dev"
    (tmp_path / "vllm.egg-info").mkdir()
    (tmp_path / "vllm.egg-info/PKG-INFO").write_text(f"Name: vllm\nVersion: {ANOTHER}+acme\n")
    examined = report("doctor", "--quick", path=[tmp_path])
    assert (examined["release"], examined["label"]) == (RELEASE, f"{ANOTHER}+acme")
    assert selected() - selected(path=[tmp_path]) == {"attention.packed_qkv", "executor.cpu_stack"}
    warned = python("import vllm_hijack; vllm_hijack.status()", path=[tmp_path]).stderr
    assert "attention.packed_qkv steps aside" in warned

    result, source, ran = fresh(generate_in_fork, tiny("llama"), path=[tmp_path])
    assert source.startswith(str(tmp_path))
    assert ran
    assert_matches(tiny("llama"), result)


def test_a_build_that_vllm_takes_for_its_cpu_one_generates(tmp_path, tiny):
    add_metadata(tmp_path, "vllm", f"{RELEASE}+cpu")
    assert_matches(tiny("llama"), fresh(generate, tiny("llama"), path=[tmp_path]))
