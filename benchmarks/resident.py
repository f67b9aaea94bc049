"""This process's memory, as Linux counts it."""

import re
from pathlib import Path


def status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10
