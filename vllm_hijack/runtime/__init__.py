"""The worker, executor and attention backend for any torch device."""
