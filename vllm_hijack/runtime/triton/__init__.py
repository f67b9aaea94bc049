"""vLLM's interfaces, over the kernels in `ops.triton`."""
