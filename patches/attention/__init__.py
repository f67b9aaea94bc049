"""The attention forward and its backend."""
