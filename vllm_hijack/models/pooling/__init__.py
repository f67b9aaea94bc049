"""Models that give vectors and scores, and no tokens.

`choice` decides whether a checkpoint pools, and writes its `Recipe`. `model` runs transformers'
class for it where vLLM has none, and `pooler` follows the recipe after either class.
"""
