"""A real Ray cluster on 127.0.0.1, started with none of the layer's variables."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Without this, Ray trades 127.0.0.1 for the machine's public address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Even with no dashboard and no usage report, Ray starts a process that asks the clouds' metadata
# addresses where it is. Workers don't need that process, so it is never started.
_START = """
import ray._private.node, ray.scripts.scripts
assert ray._private.node.Node.start_api_server
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
ray.scripts.scripts.main()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def started(*command, env, log):
    """Run a command until the block ends, and then end it with all that it started."""
    with Path(log).open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **env},
            cwd=Path(log).parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def ray_cluster():
    """Gives the environment in which a driver finds the cluster."""
    port = free_port()
    # A short folder: Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        options = (
            f"start --head --block --node-ip-address=127.0.0.1 --port={port} --num-cpus=4 "
            f"--num-gpus=2 --object-store-memory=100000000 --temp-dir={folder} "
            "--include-dashboard=false --disable-usage-stats"
        )
        log = Path(folder, "start.log")
        shared = {**LOOPBACK, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        env = {**shared, "PYTHONUNBUFFERED": "1", "RAY_enable_metrics_collection": "false"}
        with started(sys.executable, "-c", _START, *options.split(), env=env, log=log) as head:
            wait_until(lambda: "runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield {**shared, "RAY_ADDRESS": f"127.0.0.1:{port}"}
