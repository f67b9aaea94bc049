"""vllm_hijack's logger."""

import logging

# A child of vLLM's logger: its lines share vLLM's format, level and logging config.
logger = logging.getLogger("vllm.hijack")
