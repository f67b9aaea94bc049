"""What vLLM's attention backends for GPUs lack. The cache and each step's metadata stay theirs."""
