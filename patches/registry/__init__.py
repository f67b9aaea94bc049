"""vLLM's model classes."""
