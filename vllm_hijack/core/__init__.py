"""Patch records, plans, profiles and detection. Nothing here imports vLLM or torch."""
