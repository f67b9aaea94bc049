"""Packages that have drifted since vLLM was released."""
