"""How much of the host's memory this process may still take."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

# The limit, the usage, and the statistic for page cache that the kernel can drop.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def free_host_memory(root: Path = Path("/")) -> int | None:
    """The least of the machine's available bytes and the room under every cgroup limit."""
    rooms = list(_cgroup_rooms(root))
    available = _table(root / "proc/meminfo").get("MemAvailable:")
    if available is not None:
        rooms.append(available * 1024)
    return max(min(rooms), 0) if rooms else None


def _cgroup_rooms(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        limit_file, usage_file, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
        # An ancestor's limit binds too, and in a container the mount is the group itself.
        own = Path(group.lstrip("/"))
        for folder in (mount / own, *(mount / parent for parent in own.parents)):
            limit, usage = _text(folder / limit_file), _text(folder / usage_file)
            if limit.isdigit():
                cached = _table(folder / "memory.stat").get(droppable, 0)
                yield int(limit) - max(int(usage or 0) - cached, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
