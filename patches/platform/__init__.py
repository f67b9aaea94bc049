"""Which device vLLM believes that it is on."""
