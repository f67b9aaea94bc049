"""Installed as users install it, the layer runs the example from outside the checkout."""

import shutil
import sys
import sysconfig
import venv

import pytest

from support.process import ROOT, run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, so that no build leaves files in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("vllm_hijack", "patches", "profiles"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc", "*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git, with no compiler"])
def test_the_example_runs(source, tmp_path, route):
    requirement = f"git+{source.as_uri()}"
    if route == "wheel":
        # By way of a source distribution, which must hold all that the wheel needs.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    interpreter = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", interpreter]
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, env={"CC": "absent"})
    # Borrow vLLM from this environment. Its own .pth files, the editable install's too, don't run.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = "import sys; print(sys.modules['vllm_hijack'].__file__)"
    hooked = run(interpreter, "-c", where, env={"VLLM_HIJACK_PROFILE": "cpu"})
    assert hooked.stdout.startswith(str(site))
    examined = run(tmp_path / "env/bin/vllm-hijack", "doctor", "--quick").stdout
    assert ("they were not built" in examined) == (route != "wheel")
    done = run(interpreter, shutil.copy(ROOT / "examples/chat.py", tmp_path))
    assert "Paris" in done.stdout
    assert "attention.packed_qkv: applied" in done.stdout
