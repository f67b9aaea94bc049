"""Process groups for the portable worker. vLLM needs them even in a single process."""

from __future__ import annotations

import gc
import os
import socket
import weakref
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed

from vllm_hijack import layer
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.settings import exported

from vllm.distributed import parallel_state

THREADS = "OMP_NUM_THREADS"
_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass
class _Groups:
    """torch and vLLM each keep one set of groups for the whole process."""

    #: vllm_hijack made them, and so may end them. A training stack's own are left alone.
    ours: bool = False
    workers_on_host: int = 1
    users: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


GROUPS = _Groups()


def claim(executor: Any) -> None:
    """Make the groups ready for a new engine. Engines of one worker each can share them."""
    size = executor.parallel_config.world_size
    if GROUPS.ours and torch.distributed.is_initialized():
        held = torch.distributed.get_world_size()
        if max(size, held) > 1:
            gc.collect()
            if GROUPS.users:
                raise UnsupportedError(
                    f"An engine of {size} workers can't start beside a living one of {held}: a "
                    "process has one set of process groups. Delete the other engine first."
                )
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            GROUPS.ours, GROUPS.workers_on_host = False, 1
    GROUPS.users.add(executor)


def join(worker: Any) -> None:
    """Make this worker a member of its engine's groups."""
    parallel, method = worker.parallel_config, worker.distributed_init_method
    backend = layer.active_profile().device.distributed_backend
    if parallel.world_size == 1 and (GROUPS.ours or not torch.distributed.is_initialized()):
        backend = "gloo"  # a group of one sends nothing, so it needs no vendor's library
    # gloo listens even in a group of one, and by default on the machine's public address.
    one_host = parallel.world_size == 1 or method.startswith("file:")
    interface = "lo" if one_host else os.environ.get(_INTERFACE) or _interface_towards(method)
    with exported({_INTERFACE: interface} if interface else {}):
        if not torch.distributed.is_initialized():
            _init_world(backend, method, worker.rank, parallel.world_size)
        parallel_state.init_distributed_environment(
            parallel.world_size, worker.rank, method, worker.local_rank, backend
        )
        parallel_state.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )


def _interface_towards(method: str) -> str | None:
    """The network interface that leads to the driver.

    gloo would go by this machine's name, which often stands for a loopback address.
    """
    driver = urlsplit(method)
    if driver.scheme != "tcp":
        return None
    family, kind, _, _, address = socket.getaddrinfo(
        driver.hostname, driver.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if own in [a.address for a in held]), None)


def _init_world(backend: str, method: str, rank: int, size: int) -> None:
    meeting: dict[str, Any] = {"init_method": method}
    if size == 1:
        meeting = {"store": torch.distributed.HashStore()}
    torch.distributed.init_process_group(backend, rank=rank, world_size=size, **meeting)
    GROUPS.ours = True
    if size > 1:
        hosts = [None] * size
        torch.distributed.all_gather_object(hosts, socket.gethostname())
        GROUPS.workers_on_host = hosts.count(hosts[rank])
        # A forked worker has its parent's thread count, whatever the variable says.
        if os.environ.get(THREADS, "").isdigit():
            torch.set_num_threads(int(os.environ[THREADS]))
