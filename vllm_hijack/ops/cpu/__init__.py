"""Native kernels for x86-64, each with a PyTorch reference in `ops` or in vLLM."""
