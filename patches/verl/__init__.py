"""verl and its forks, which put an engine together from subclasses of vLLM 0.6.3's parts."""
