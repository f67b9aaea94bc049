"""Let go of a port that the parent process only reserved."""

from __future__ import annotations

import os
import socket
from contextlib import suppress


def release_reserved_ports() -> None:
    """Close this process's copies of TCP sockets that are bound, but neither listen nor talk."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            held = socket.socket(fileno=descriptor)
            reserved = _is_reserved(held)
            held.detach()
            if reserved:
                # Not close(): the object that owns the number would one day close it again.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor)


def _is_reserved(held: socket.socket) -> bool:
    if held.family not in (socket.AF_INET, socket.AF_INET6) or held.type != socket.SOCK_STREAM:
        return False
    with suppress(OSError):
        return not held.getpeername()
    return not held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
