"""Print reports."""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from collections.abc import Sequence


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Align the columns. On a terminal, the last one wraps."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths), 30)
    for *cells, last in rows:
        lines = textwrap.wrap(last, room, break_long_words=False) if sys.stdout.isatty() else [last]
        left = "".join(cell.ljust(width) for cell, width in zip(cells, widths))
        print((left + f"\n{' ' * len(left)}".join(lines)).rstrip())
