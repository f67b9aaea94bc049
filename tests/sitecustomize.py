"""Python runs this in each process that a test starts, since this folder is on their path."""

import atexit
import gc
import os

# Collecting garbage is a quarter of the time that importing vLLM takes, and most of its exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

if os.environ.get("SIMULATED_GPU"):
    from support import gpu

    gpu.install()
