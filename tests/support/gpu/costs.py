"""What one step of an engine costs on the simulated GPU, counted and not timed."""

import gc
import sys
from collections import Counter
from pathlib import Path

from support.gpu import memory

_SIMULATOR = str(Path(__file__).parent)


def cost_of(step):
    """Waits for the device, launches, and Python calls, but for the simulator's."""
    before, ours = Counter(memory.COUNTS), [True]

    def watch(frame, event, _):
        if event == "return" and len(ours) > 1:
            ours.pop()
        elif event == "call":
            code = frame.f_code
            # What a kernel calls is the kernel's. vLLM's custom ops come back out of the simulator.
            inside = code.co_filename.startswith(_SIMULATOR)
            ours.append(not inside and (ours[-1] or code in python_ops))
            memory.COUNTS["calls"] += ours[-1]

    python_ops = {function.__code__ for function in memory.PYTHON_OPS.values()}
    gc.collect()  # or a finaliser's calls might be counted
    sys.setprofile(watch)
    try:
        step()
    finally:
        sys.setprofile(None)
    used = memory.COUNTS - before
    return {name: used[name] for name in ("waits", "launches", "calls")}
