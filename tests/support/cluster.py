"""Real Ray clusters that no other machine can reach, with none of the layer's variables."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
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
# LOOPBACK also keeps Ray from looking for a route to the internet, but bars a second node. This
# allows one in the command alone.
_JOIN = """
import types, ray.scripts.scripts as cli
cli.ray_constants = types.SimpleNamespace(**{**vars(cli.ray_constants), "ENABLE_RAY_CLUSTER": True})
"""
#: The two ends of a link between two network namespaces. Neither has any other route.
HEAD, OTHER = "192.0.2.1", "192.0.2.2"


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


def _shared():
    return {**LOOPBACK, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


@contextmanager
def _ray_node(options, shared, within=()):
    # A short folder: Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        options = f"start --block --object-store-memory=100000000 --disable-usage-stats {options}"
        code = _JOIN + _START
        if "--head" in options:
            code, options = _START, f"{options} --temp-dir={folder} --include-dashboard=false"
        log = Path(folder, "start.log")
        env = {**shared, "PYTHONUNBUFFERED": "1", "RAY_enable_metrics_collection": "false"}
        command = (*within, sys.executable, "-c", code, *options.split())
        with started(*command, env=env, log=log) as node:
            wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
            yield


@contextmanager
def ray_cluster():
    """Gives the environment in which a driver finds the cluster."""
    port, shared = free_port(), _shared()
    options = f"--head --node-ip-address=127.0.0.1 --port={port} --num-cpus=4 --num-gpus=2"
    with _ray_node(options, shared):
        yield {**shared, "RAY_ADDRESS": f"127.0.0.1:{port}"}


def can_make_namespaces():
    trial = "unshare -rnu sh -c 'nsenter -V && ip link add name one type veth peer name two'"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


@contextmanager
def _machine(name, *unshare):
    """Gives the id of a process with a network and a host name of its own, and the way in."""
    # Debian gives a machine's own name a loopback address, so the name doesn't help others.
    with tempfile.TemporaryDirectory() as folder:
        log, hosts = Path(folder, "log"), Path(folder, "hosts")
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        steps = f"hostname {name} && mount --bind {hosts} /etc/hosts && ip link set lo up"
        script = f"{steps} && echo ready && exec sleep infinity"
        with started(*unshare, "-num", "sh", "-c", script, env={}, log=log) as holder:
            wait_until(lambda: "ready" in log.read_text() or holder.poll() is not None)
            assert holder.poll() is None, log.read_text()
            way_in = ("-U", "-n", "-u", "-m", "--preserve-credentials", "--wd=.")
            yield holder.pid, ("nsenter", f"--target={holder.pid}", *way_in)


@contextmanager
def two_nodes(cpus):
    """Gives what to put before a command to run it on the head node, and a driver's environment."""
    shared = _shared()
    # The nodes get none of the tests' hints about the network.
    bare = ("env", "-u", "VLLM_HOST_IP", "-u", "GLOO_SOCKET_IFNAME")
    with ExitStack() as stack:
        _, head = stack.enter_context(_machine("head", "unshare", "-r"))
        pid, other = stack.enter_context(_machine("other", *head, "unshare"))
        link = f"ip link add name link1 type veth peer name link2 netns {pid}"
        subprocess.run([*head, *link.split()], check=True)
        for node, name, address in ((head, "link1", HEAD), (other, "link2", OTHER)):
            script = f"ip address add {address}/30 dev {name} && ip link set {name} up"
            subprocess.run([*node, "sh", "-c", script], check=True)
        for node, options in (
            (head, f"--head --port=6379 --node-ip-address={HEAD}"),
            (other, f"--address={HEAD}:6379 --node-ip-address={OTHER}"),
        ):
            stack.enter_context(_ray_node(f"{options} --num-cpus={cpus}", shared, (*node, *bare)))
        yield (*head, *bare), {**shared, "RAY_ADDRESS": f"{HEAD}:6379"}
