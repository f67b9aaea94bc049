"""The ways to a model that pools: `LLM`'s methods and the server's routes."""
