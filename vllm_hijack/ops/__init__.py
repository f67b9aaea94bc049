"""Kernels on plain tensors."""
