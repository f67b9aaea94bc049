"""Let a config that transformers 5 built answer to the keys of transformers 4, as vLLM asks it.

The older keys are aliases in the config's own `attribute_map`. So they survive a copy or a pickle,
and the newer keys stay as they were for transformers' model code.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import PretrainedConfig

from vllm_hijack import families
from vllm_hijack.checkpoint import rope
from vllm_hijack.checkpoint.formats import in_older_format
from vllm_hijack.core.errors import UnsupportedError

IS_NEEDED = hasattr(PretrainedConfig, "standardize_rope_params")
_PREFIX, _BEYOND = "_older_", "_older_code_lacks"
# Every config of transformers 4 has these.
_USUAL = {
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    **dict.fromkeys(("is_decoder", "add_cross_attention"), False),
}


def add(config: Any) -> Any:
    for part in _parts(config):
        add(part)
    if "attribute_map" in vars(config):
        return config
    newer = config.to_dict()
    try:
        older = in_older_format(newer)
    except UnsupportedError as error:
        older = rope.for_context_only(newer)
        vars(config)[_BEYOND] = str(error)
    if families.by_type(config.model_type).flat:
        older = {**older.get("text_config", {}), **older}
    lent = {key: own for key, own in older.items() if key not in newer or own != newer[key]}
    parts = [key for key, own in vars(config).items() if _is_config(own)]
    others = (*parts, "torch_dtype", "attribute_map")
    lent = {key: own for key, own in lent.items() if key not in others and key[0] != "_"}
    # transformers raises for a key that differs by layer, even in `hasattr`.
    if by_layer := sorted(config.per_layer_attributes or ()):
        lent.update({key: vars(config).get(key) for key in by_layer})
        vars(config)[_BEYOND] = f"Its layers differ in {', '.join(by_layer)}."
    usual = {**_USUAL, "tie_word_embeddings": is_written_for_4(config)}
    absent = {key: own for key, own in usual.items() if not hasattr(config, key)}
    lent = {"rope_scaling": older.get("rope_scaling"), **absent, **lent}
    aliases = {"torch_dtype": "dtype", **{key: _PREFIX + key for key in lent}}
    vars(config).update({_PREFIX + key: own for key, own in lent.items()})
    vars(config)["attribute_map"] = {**config.attribute_map, **aliases}
    return config


def is_written_for_4(config: Any) -> bool:
    """Whether its class is vLLM's or a checkpoint's own, and knows nothing of the newer keys."""
    kind = type(config)
    declared = inspect.signature(kind).parameters
    return not kind.__module__.startswith("transformers.") and "rope_parameters" not in declared


def falls_short(config: Any) -> str | None:
    """Why no class that reads the older keys can compute this config, if none can."""
    return vars(config).get(_BEYOND) or next(filter(None, map(falls_short, _parts(config))), None)


def without(config: Any) -> Any:
    """A copy, as transformers built it."""
    own = copy.deepcopy(config)
    _remove(own)
    return own


def _remove(config: Any) -> None:
    for key in [key for key in vars(config) if key.startswith(_PREFIX) or key == "attribute_map"]:
        del vars(config)[key]
    for part in _parts(config):
        _remove(part)


def _parts(config: Any) -> Iterator[Any]:
    return filter(_is_config, list(vars(config).values()))


def _is_config(value: Any) -> bool:
    return isinstance(value, PretrainedConfig)
