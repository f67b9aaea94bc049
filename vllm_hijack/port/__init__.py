"""`vllm-hijack port`: read a model's code, and write a native class for it."""
