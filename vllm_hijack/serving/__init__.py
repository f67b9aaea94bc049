"""What the patches add to vLLM's OpenAI server. For every profile."""
