"""`port` as a command: its names, its files, resuming, and bad input."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.checkpoints import edit_json
from support.process import cli, python, report, run
from vllm_hijack import HijackError
from vllm_hijack.cli import main
from vllm_hijack.port.writer import Pack


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("helium", head_dim=16), tmp_path / "model")


def port(model, out, *more):
    return report("port", "mine", model, "--dry-run", "--out", out, *more)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.*")}


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("yi", "Yi"), ("gpt_neox", "GPTNeoX"), ("ernie4_5", "Ernie45"), ("my_model", "MyModel")],
)
def test_the_name_gives_the_prefix(name, prefix):
    assert Pack(name, Path()).class_name == f"{prefix}ForCausalLM"


@given(st.text(max_size=50) | st.from_regex(r"[a-z_./\n0-9]{1,9}", fullmatch=True))
def test_a_name_is_refused_or_stays_in_its_folder(name):
    try:
        pack = Pack(name, Path("/out"))
    except HijackError:
        return
    assert pack.model_file.resolve().parents[2] == Path("/out")
    assert pack.class_name.isidentifier()
    assert pack.package.isidentifier()


def test_it_resumes_and_never_overwrites(model, tmp_path):
    out = tmp_path / "out"
    first = port(model, out)
    assert (first["started_at"], first["native"], first["verification"]) == ("analyse", True, None)
    written = contents(out)
    own = Path(first["written"][0])
    own.write_text("# my edit\n")
    for path in first["written"][1:3]:
        Path(path).unlink()
    second = port(model, out)
    assert (second["started_at"], second["written"]) == ("register", first["written"][1:3])
    assert [port(model, out)[key] for key in ("started_at", "written")] == ["validate", []]
    assert contents(out) == {**written, str(own.relative_to(out)): "# my edit\n"}


def test_what_it_writes_is_clean(model, tmp_path):
    port(model, tmp_path / "out")
    run(
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select",
        "E4,E7,F",
        tmp_path / "out",
    )


@pytest.mark.parametrize(
    ("answer", "wrote"), [("y\n", True), (" Yes\r\n", True), ("n\n", False), ("", False)]
)
def test_review_pauses_after_the_differences(model, tmp_path, answer, wrote):
    command = [sys.executable, "-m", "vllm_hijack", "port", "mine", model, "--dry-run", "--review"]
    done = subprocess.run(command, input=answer, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.index("rotary pairs") < done.stdout.index("[y/N]")
    assert (done.returncode, (tmp_path / "mine-pack").exists()) == (int(not wrote), wrote)


def test_a_dry_run_imports_no_model_code_and_needs_no_device(model, tmp_path):
    arguments = ["port", "mine", str(model), "--out", str(tmp_path), "--profile", "trn2"]
    python(f"""
        import sys
        from vllm_hijack.cli import main
        assert main({[*arguments, "--dry-run"]!r}) == 0
        assert not {{"torch", "transformers", "vllm"}} & set(sys.modules)
    """)
    assert (tmp_path / "mine-pack/mine_pack/model.py").exists()
    done = cli(*arguments)
    assert (done.returncode, "needs torch_neuronx" in done.stderr) == (1, True)


def test_no_value_of_the_config_and_no_path_becomes_code(model, tmp_path):
    plain = port(model, tmp_path / "plain")["written"][0]
    attack = "\"\"\"'\n__import__('os').abort()#{0}\\"
    edit_json(model, _name_or_path=attack, **{attack: attack}, rope_theta=123456.0)
    folder = model.rename(tmp_path / attack)
    written = port(folder, tmp_path / "out")["written"]
    assert Path(written[0]).read_text() == Path(plain).read_text()
    for path in written[-2:]:
        tree = ast.parse(Path(path).read_text())
        assert str(folder) in [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)
        ]
        assert "abort" not in [
            node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)
        ]


def test_checkpoints_as_people_have_them(model, tmp_path):
    expected = Path(port(model, tmp_path / "plain")["written"][0]).read_text()
    edit_json(model, rope_theta=..., rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    config, weights = model / "config.json", model / "model.safetensors"
    config.write_bytes(
        json.dumps(json.loads(config.read_text()), indent=2)
        .replace("\n", "\r\n")
        .encode("utf-8-sig")
    )
    torch.save(load_file(weights), model / "pytorch_model.bin")
    weights.unlink()
    found = Path(port(f"{model}/", tmp_path / "other")["written"][0]).read_text()
    assert found == expected.replace('getattr(config, "rope_scaling", None)', "config.rope_scaling")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", b"{", "can't be read as JSON"),
        ("config.json", b"[" * 100_000, "can't be read as JSON"),
        ("config.json", b" " * (2 << 20), "over 1 MiB"),
        ("config.json", b'{"architectures": ["a; b"]}', "must begin with a class's name"),
        ("config.json", b'{"architectures": ["NoSuchForCausalLM"]}', "has the code of NoSuch"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "download it again"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_checkpoint_is_named_and_nothing_is_written(model, tmp_path, file, content, words):
    (model / file).unlink() if content is None else (model / file).write_bytes(content)
    assert words in port(model, tmp_path / "out")["error"]
    assert not (tmp_path / "out").exists()


def test_other_prerequisites(model, tmp_path):
    assert "must be snake_case" in report("port", "../Yi", model)["error"]
    assert "not a folder" in port(model, model / "config.json")["error"]
    assert "needs a profile" in port(model, tmp_path, "--profile", "off")["error"]
    (tmp_path / "mine-pack").symlink_to(model)
    assert "is a file or a link" in port(model, tmp_path)["error"]
    edit_json(model, auto_map={"AutoModelForCausalLM": "../../x.Y"})
    assert "pass --trust-remote-code" in report("port", "mine", model)["error"]
    assert "not in its own files" in port(model, tmp_path / "out")["analysis"]["cannot_express"]


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 10**12)
    | st.floats()
    | st.sampled_from(["", "yarn", "'"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["rope_type", "factor"]), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=60)
@given(data=st.data(), junk=JUNK)
def test_any_value_in_the_config_ends_in_a_report(tiny, tmp_path_factory, capsys, data, junk):
    source, out = Path(tiny("exaone4")), tmp_path_factory.mktemp("junk")
    config = json.loads((source / "config.json").read_text())
    key = data.draw(st.sampled_from(sorted([*config, "head_dim", "auto_map", "rope_parameters"])))
    (out / "config.json").write_text(json.dumps({**config, key: junk}))
    (out / "model.safetensors").symlink_to(source / "model.safetensors")
    status = main(["port", "m", str(out), "--dry-run", "--json", "--out", str(out)])
    assert status == int("error" in json.loads(capsys.readouterr().out))
    for path in out.rglob("*.py"):
        ast.parse(path.read_text())
