"""`vllm-hijack verify`. The engine and the reference each run in a process of their own."""
