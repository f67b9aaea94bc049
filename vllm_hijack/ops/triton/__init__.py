"""Kernels in Triton. None waits for the host, so a CUDA graph can hold any of them.

Triton reads annotations as they are written, so these modules don't postpone them. A kernel gets
any tensor in place of one that is absent, and reads none of it. Arguments that change from step to
step are named in `do_not_specialize`, or Triton would compile again in the middle of serving.
"""
