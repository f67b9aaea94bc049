"""The server's end: by a signal, and by the death of its engine or a worker.

Each case ends a server, so CI runs two, and test_launchers.py ends its servers in other ways.
TEST_EVERY_STOP=1 runs them all.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest
import requests

from support.cluster import free_port, is_gone, started, wait_until
from support.installs import add_pack
from support.server import LAUNCHERS, Server, assert_ended, serving

IN_PROCESS = ("--disable-frontend-multiprocessing",)
TENSOR, PIPELINE = ("--tensor-parallel-size", "2"), ("--pipeline-parallel-size", "2")
# A file in the server's folder tells each step what to do.
TRICKS = '''
import time

def stick():
    while Path("stick").exists():
        Path("stuck").touch()
        time.sleep(0.05)

@patch("tricks.load", "vllm.worker.worker.Worker.load_model", expect="(self)")
def load(wrapped, worker, args, kwargs):
    """Misbehave when asked to."""
    stick()
    return wrapped()

@patch("tricks.step", "vllm.worker.worker_base.LocalOrDistributedWorkerBase.execute_model",
       expect="(self, execute_model_req)")
def step(wrapped, worker, args, kwargs):
    """Take long enough for a request to stay open, and misbehave when asked to."""
    time.sleep(0.05)
    stick()
    if Path("fail").exists():
        raise ValueError("a step failed")
    return wrapped(*args, **kwargs)
'''
LONG = {"max_tokens": 500, "ignore_eos": True}
long_form = pytest.mark.skipif(not os.environ.get("TEST_EVERY_STOP"), reason="set TEST_EVERY_STOP")


def extra(*values):
    return pytest.param(*values, marks=long_form)


@dataclass
class Scene:
    server: Server
    pool: ThreadPoolExecutor
    family: list

    def open(self, **fields):
        """Send a request, and wait until the engine has it."""
        before = self.log.count("Added request")
        reply = self.pool.submit(self.server.complete, **{**LONG, **fields})
        wait_until(lambda: self.log.count("Added request") > before)
        return reply

    @property
    def log(self):
        return self.server.log.read_text()

    def tell(self, trick):
        self.server.log.with_name(trick).touch()
        if trick == "stick":
            wait_until(self.server.log.with_name("stuck").exists)

    def member(self, role):
        """The engine is the server's first descendant, and a worker is its last."""
        loaded = [p for p in self.family if "resource_tracker" not in " ".join(p.cmdline())]
        return loaded[0 if role == "engine" else -1]

    def status(self):
        status = self.server.process.wait(60)
        wait_until(lambda: all(is_gone(process.pid) for process in self.family), 10)
        return status


@pytest.fixture
def scene(model, tmp_path):
    @contextmanager
    def start(launcher, *options, **env):
        env["PYTHONPATH"] = str(add_pack(tmp_path / "site", "tricks", TRICKS))
        running = serving(model, tmp_path, *options, launcher=launcher, env=env)
        with ThreadPoolExecutor() as pool, running as server:
            yield Scene(server, pool, server.process.children(recursive=True))

    return start


@pytest.mark.parametrize(
    ("launcher", "options", "send", "kind"),
    [
        ("vllm-hijack serve", (), os.killpg, signal.SIGTERM),
        extra("vllm serve", TENSOR, os.kill, signal.SIGTERM),
        extra("python -m", (), os.killpg, signal.SIGINT),
        extra("python -m", (*IN_PROCESS, *TENSOR), os.killpg, signal.SIGINT),
        extra("vllm-hijack serve", PIPELINE, os.killpg, signal.SIGTERM),
        extra("vllm serve", IN_PROCESS, os.kill, signal.SIGTERM),
    ],
)
def test_a_signal_drains_what_it_can_and_ends_the_rest(scene, launcher, options, send, kind):
    with scene(launcher, *options, VLLM_HIJACK_DRAIN_SECONDS="5") as s:
        plain, stream, short = s.open(), s.open(stream=True), s.open(max_tokens=8)
        send(s.server.process.pid, kind)
        assert short.result().json()["usage"]["completion_tokens"] == 8
        assert_ended(plain, stream, 503)
        with pytest.raises(requests.ConnectionError):
            s.server.get("/health")
        assert s.status() == 0


@long_form
@pytest.mark.parametrize("options", [(), TENSOR, IN_PROCESS, (*IN_PROCESS, *TENSOR)])
def test_a_stuck_step_does_not_hold_the_exit(scene, options):
    with scene("vllm-hijack serve", *options) as s:
        plain, stream = s.open(), s.open(stream=True)
        s.tell("stick")
        s.server.process.terminate()
        assert_ended(plain, stream, 503)
        assert s.status() == 0


@long_form
def test_a_second_ctrl_c_cuts_the_drain_short(scene):
    with scene("vllm serve", VLLM_HIJACK_DRAIN_SECONDS="600") as s:
        plain, stream = s.open(), s.open(stream=True)
        os.killpg(s.server.process.pid, signal.SIGINT)
        wait_until(lambda: "Waiting for connections" in s.log)
        os.killpg(s.server.process.pid, signal.SIGINT)
        assert_ended(plain, stream, 503)
        assert s.status() == 0


@long_form
@pytest.mark.parametrize(
    ("launcher", "options", "cause"),
    [
        ("python -m", IN_PROCESS, "fail"),
        ("vllm serve", (), "fail"),
        ("vllm-hijack serve", (), "engine"),
        ("python -m", TENSOR, "engine"),
        ("vllm serve", TENSOR, "worker"),
        ("vllm serve", TENSOR, "worker, in a stuck step"),
        ("vllm-hijack serve", (*IN_PROCESS, *TENSOR), "worker, in a stuck step"),
        ("python -m", PIPELINE, "worker"),
    ],
)
def test_a_death_fails_open_requests_and_the_exit_status(scene, launcher, options, cause):
    with scene(launcher, *options) as s:
        plain, stream = s.open(), s.open(stream=True)
        if "stuck" in cause:
            s.tell("stick")
        if cause == "fail":
            s.tell("fail")
        else:
            s.member(cause).kill()
        assert_ended(plain, stream, 500)
        assert s.status() == 1


@long_form
@pytest.mark.parametrize(
    ("options", "role", "kind"),
    [
        ((), "engine", signal.SIGTERM),
        (TENSOR, "worker", signal.SIGKILL),
        ((*IN_PROCESS, *TENSOR), "worker", signal.SIGTERM),
    ],
)
def test_an_idle_server_notices_a_death(scene, options, role, kind):
    with scene("vllm-hijack serve", *options) as s:
        s.member(role).send_signal(kind)
        assert s.status() == 1


@long_form
def test_a_killed_group_leaves_nothing(scene):
    with scene("vllm-hijack serve", *TENSOR) as s:
        os.killpg(s.server.process.pid, signal.SIGKILL)
        assert s.status() == -signal.SIGKILL


@long_form
@pytest.mark.parametrize("options", [(), IN_PROCESS])
def test_a_signal_ends_a_start_that_is_stuck(model, tmp_path, options):
    env = {"PYTHONPATH": str(add_pack(tmp_path / "site", "tricks", TRICKS))}
    address = ("--host", "127.0.0.1", "--port", free_port())
    (tmp_path / "stick").touch()
    command = (*LAUNCHERS["vllm-hijack serve"], model, *address, *options)
    with started(*command, env=env, log=tmp_path / "log") as process:
        wait_until((tmp_path / "stuck").exists, 300)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) != 0
        wait_until(lambda: all(is_gone(child.pid) for child in family), 10)


@pytest.mark.slow
def test_without_the_patch_a_death_is_the_clients_fault_and_a_success(scene):
    with scene("python -m", *IN_PROCESS, VLLM_HIJACK_SKIP="serving.stop") as s:
        plain = s.open()
        s.tell("fail")
        assert plain.result().status_code == 400
        with pytest.raises(psutil.TimeoutExpired):
            s.server.process.wait(1)
        assert s.server.complete().status_code == 500
        assert s.status() == 0
