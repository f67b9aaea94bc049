"""What makes vLLM's model classes compute what a checkpoint says."""
