import contextlib
import json
import os
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack import Capability, ProfileError
from vllm_hijack.core.detect import choose
from vllm_hijack.core.memory import free_host_memory
from vllm_hijack.core.packs import load_packs
from vllm_hijack.core.profile import Profile
from vllm_hijack.core.profile_file import load_profile
from vllm_hijack.core.settings import Settings
from vllm_hijack.layer import select_profile

PACKS = load_packs()
MINE = """# Café's machine
extends = "cpu"
description = "Mine"

[capabilities]
packed_qk_rotary = false

[defaults.dtype]
bfloat16 = "float32"
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="mine.toml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_profile(str(path), PACKS)

    return load


def test_a_child_overrides_key_by_key(load):
    profile = load(MINE)
    assert (profile.name, profile.device.type) == ("mine", "cpu")
    assert profile.supports(Capability.PORTABLE_RUNTIME)
    assert not profile.supports(Capability.PACKED_QK_ROTARY)
    assert profile.defaults.dtype == {"float32": "float32", "bfloat16": "float32"}


def test_a_child_inherits_neither_evidence_nor_rank(load):
    assert (load(MINE).evidence, load(MINE).detect.priority) == ("not-run", None)


def test_extends_takes_a_path_relative_to_the_file(load):
    parent = load(MINE, "parent.toml")
    assert load('extends = "parent.toml"').capabilities == parent.capabilities


def test_a_profile_survives_json(load):
    assert Profile.from_dict(json.loads(json.dumps(asdict(load(MINE))))) == load(MINE)


@pytest.mark.parametrize(
    "content",
    [
        MINE.encode("utf-8-sig"),
        MINE.replace("\n", "\r\n").encode("utf-8-sig"),
        MINE.replace("\n", "\r").encode(),
        MINE.replace("\n", "\r\n").encode("utf-16"),
        MINE.encode("cp1252"),
        MINE.replace(" = ", "\u00a0=\t").strip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, content):
    assert load(content) == load(MINE)


@pytest.mark.parametrize("typed", ["cuda", " CUDA\n", '"Cuda"'])
def test_a_name_in_any_case_with_stray_spaces(typed):
    assert select_profile(Settings.read({"VLLM_HIJACK_PROFILE": typed}), PACKS)[0].name == "cuda"


@pytest.mark.parametrize(("typed", "meant"), [("", "auto"), (" Auto ", "auto"), ("OFF ", "off")])
def test_auto_and_off(typed, meant):
    assert Settings.read({"VLLM_HIJACK_PROFILE": typed}).profile == meant


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('extend = "cpu"', r"mine.toml:1: unknown key 'extend'. Did you mean 'extends'"),
        ('\nextends = "cpuu"', r"mine.toml:2: .*Did you mean 'cpu'"),
        ('extends = "gone.toml"', r"mine.toml:1: .*gone.toml does not exist"),
        ('extends = "mine.toml"', r"mine.toml:1: .*cycle: mine.toml > mine.toml"),
        (MINE.replace("qk_", "qkv_"), r":6: unknown capability .*Did you mean 'packed_qk_rotary'"),
        (MINE.replace("false", '"false"'), r":6: .* must be true or false"),
        (MINE.replace('"float32"', '"flaot32"'), r":9: .*Did you mean 'float32'"),
        ('# type = 1\n[device]\ntype = "cpu"\nextends = "cpu"', r":4: .*belongs at the top"),
        ("kv_cache_share = 0.1", r":1: .*belongs under \[defaults\]"),
        ("[defaults]\nkv_cache_share = nan", r":2: .*above 0 and at most 1"),
        ('capabilities = ["lora"]', r":1: capabilities must be a table"),
        ('[device]\nmodules = "torch_npu"', r":2: .*a list"),
        ("format = 2", r":1: format must be 1"),
        ("", r"no capabilities"),
        ("[capabilities]\nportable_runtime = true", r":2: .*needs a torch device"),
        ("\nextends = cpu", r"not valid TOML: .*line 2"),
        ("extends = \u201ccpu\u201d", r"curly quotes"),
        pytest.param("#" * 70_000, r"limit for a profile is 64 KiB", id="large"),
        pytest.param("a = " + "[\n" * 9000, r":17: nested more than 16", id="deep"),
        pytest.param("a." * 30_000 + "a = 1", r":1: nested more than 16", id="dotted"),
        pytest.param("x" * 60_000 + " = 1", r"unknown key", id="long"),
    ],
)
def test_a_mistake_gets_a_short_error_with_its_place(load, content, message):
    with pytest.raises(ProfileError, match=message) as caught:
        load(content)
    assert len(str(caught.value)) < 500


def test_extends_has_a_depth_limit(load, tmp_path):
    for index in range(30):
        (tmp_path / f"{index}.toml").write_text(f'extends = "{index + 1}.toml"')
    with pytest.raises(ProfileError, match="over 16 deep"):
        load('extends = "0.toml"')


def test_what_is_no_profile(tmp_path):
    os.mkfifo(tmp_path / "pipe.toml")
    for choice, message in [
        ("of", "Did you mean 'off'"),
        (str(tmp_path), "is not a file"),
        (str(tmp_path / "pipe.toml"), "is not a file"),
        ("x" * 5000 + ".toml", "can't be read|does not exist"),
    ]:
        with pytest.raises(ProfileError, match=message):
            load_profile(choice, PACKS)


KEYS = ["extends", "device", "device.type", "detect.files", "capabilities.lora", "limits.dtypes"]
VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(["cpu", "float32"]),
    st.lists,
    max_leaves=3,
)
LINES = st.builds(lambda k, v: f"{k} = {json.dumps(v)}", st.sampled_from(KEYS), VALUES)


@given(st.binary(max_size=60) | st.lists(LINES, max_size=3).map("\n".join))
def test_any_file_gives_a_usable_profile_or_a_profile_error(load, content):
    with contextlib.suppress(ProfileError):
        assert load(content).capabilities


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "label", "chosen"),
    [
        ([], "0.6.2", "cpu"),
        (["dev/nvidia3", "dev/nvidiactl"], "0.6.2", "cuda"),
        (["usr/lib/wsl/lib/libnvidia-ml.so.1"], "0.6.2+cu118", "cuda"),
        (["dev/nvidiactl", "proc/driver/nvidia/version"], "0.6.2", "cpu"),
        (["dev/kfd"], "0.6.2", "cpu"),
        (["dev/kfd"], "0.6.2+rocm614", "stock"),
        (["dev/nvidia0"], "0.6.2+cpu", "cpu"),
        (["dev/nvidia0"], "0.6.2+openvino", "stock"),
        ([], "0.6.1.dev238+ge2c6e0a82.xpu", "stock"),
        (["libtpu.py"], "0.6.2", "stock"),
    ],
)
def test_detection(tmp_path, monkeypatch, files, label, chosen):
    monkeypatch.syspath_prepend(write_tree(tmp_path, dict.fromkeys(files, "raise SystemExit")))
    profiles = [load_profile(name, PACKS) for name in PACKS.profiles]
    assert choose(profiles, label, tmp_path)[0].name == chosen


def test_a_new_device_is_a_new_file(load, tmp_path):
    new = load('extends = "cpu"\n[detect]\nfiles = ["/dev/npu*"]')
    profiles = [new, replace(load(MINE), name="unranked"), load_profile("cpu", PACKS)]
    assert choose(profiles, "", tmp_path)[0].name == "cpu"
    assert choose(profiles, "", write_tree(tmp_path, {"dev/npu0": ""}))[0] is new


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 1024_000),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1024_000),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/app/memory.max": "9000",
                "sys/fs/cgroup/pod/memory.max": "5000",
                "sys/fs/cgroup/pod/memory.current": "3000",
                "sys/fs/cgroup/pod/memory.stat": "anon 2000\ninactive_file 1000",
            },
            3000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            4000,
        ),
    ],
)
def test_free_memory_heeds_cgroup_limits(tmp_path, files, free):
    write_tree(tmp_path, {"proc/meminfo": "MemTotal: 2000 kB\nMemAvailable: 1000 kB", **files})
    assert free_host_memory(tmp_path) == free
