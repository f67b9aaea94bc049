"""vLLM's layers on the native CPU kernels. What a kernel can't take runs as it did before."""
