"""The executor, its workers and their kernels."""
