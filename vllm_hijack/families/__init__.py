"""The quirks of each model family, in one record. A family with none needs no record."""

from vllm_hijack.families import dense, experts, gemma, gpt, multimodal
from vllm_hijack.families.family import Family

_ALL = [own for group in (dense, experts, gemma, gpt, multimodal) for own in group.FAMILIES]
_BY_TYPE = {name: own for own in _ALL for name in own.types.split()}
_BY_MODULE = {name: own for own in _ALL for name in (own.module or own.types).split()}


def by_type(model_type: object) -> Family:
    return _BY_TYPE.get(str(model_type), Family())


def by_module(module: object) -> Family:
    """By the name of the module in `vllm.model_executor.models` that holds the class."""
    return _BY_MODULE.get(str(module), Family())
