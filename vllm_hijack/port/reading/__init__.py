"""Read what a model's source computes, without importing or running any of it.

`interpreter` follows the syntax tree with `terms` in place of tensors, and `library` says what
torch's functions make of those. `decoder` then holds the result against what the native blocks
compute. So a part is known by its arithmetic, and one that is not known is named.
"""
