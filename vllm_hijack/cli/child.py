"""Do a command's work with vLLM in a process of its own, so that stdout holds the report alone."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import HijackError


def call(module: str, job: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    """Run a module. It finds `job` in the file that it is given and leaves its report there."""
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps(job))
        done = subprocess.run(
            [sys.executable, "-m", module, str(exchange)],
            env={"VLLM_NO_USAGE_STATS": "1", **environment},
            stdout=sys.stderr,
        )
        if done.returncode:
            raise HijackError(
                f"The engine's process ended with status {done.returncode}. The log above may give "
                "the cause; with none, suspect a lack of memory."
            )
        report: dict[str, Any] = json.loads(exchange.read_text())
    if "error" in report:
        raise HijackError(report["error"])
    return report
