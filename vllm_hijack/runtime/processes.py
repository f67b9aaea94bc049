"""Keep an engine's processes alike, and leave none of them behind. For every profile."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from typing import Any, Callable

from vllm_hijack import layer
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import PatchError

#: The method by which a patched worker gives its plan.
ROLL_CALL = "vllm_hijack_plan"
_FIX = "Install the same vLLM, vllm-hijack and packs for every worker."


def describe_plan() -> dict[str, Any]:
    """All that must be the same in each of an engine's processes."""
    plan = layer.active_plan()
    # One machine of a cluster may lack the kernels, which changes only its speed.
    alike = [d.patch for d in plan.selected if Capability.CPU_KERNELS not in d.patch.needs]
    return {
        "the vLLM release": plan.release,
        "the profile": plan.profile,
        **{f"patch {patch.id}": "selected" for patch in alike},
    }


def call_roll(run_workers: Callable[[str], list[dict[str, Any]]]) -> None:
    """Raise PatchError unless every worker has the driver's plan."""
    own = describe_plan()
    try:
        plans = run_workers(ROLL_CALL)
    except Exception as error:
        cause = "vllm_hijack is not on in it" if ROLL_CALL in str(error) else "it did not start"
        raise PatchError(f"A worker can't show its plan: {cause}. {_FIX}") from error
    for rank, plan in enumerate(plans):
        differences = [key for key in sorted({*own, *plan}) if own.get(key) != plan.get(key)]
        if differences:
            raise PatchError(
                f"The worker of rank {rank} has another plan than the driver. They differ in "
                f"{', '.join(differences)}. {_FIX}"
            )


def end_with_parent() -> None:
    """End this process when its parent has ended, even if that was by SIGKILL."""
    parent, first = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        # is_alive alone would not do: whatever the parent forked later keeps its pipe open.
        while os.getppid() == first and (parent is None or parent.is_alive()):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="end-with-parent", daemon=True).start()
