"""Sliding windows, layer by layer."""

from __future__ import annotations

import inspect
import re
from typing import Any

from vllm_hijack import families
from vllm_hijack.compat import configs
from vllm_hijack.core.facts import facts_of
from vllm_hijack.core.log import logger

_MANY_BLOCKS = 32


def hide_from_vllm(config: Any) -> None:
    """Rename the window, as later vLLM does, where seeing it vLLM would cut the context."""
    text = getattr(config, "text_config", config)
    if families.by_type(text.model_type).hides_window and getattr(text, "sliding_window", None):
        interleave(text)


def interleave(text: Any) -> None:
    own = getattr(text, "sliding_window", None) or getattr(text, "interleaved_sliding_window", None)
    text.interleaved_sliding_window, text.sliding_window = own, None


def window_of(config: Any, layer: int) -> int | None:
    """How many tokens that layer sees, or None for all of them."""
    window = getattr(config, "interleaved_sliding_window", None) or _declared_window(config)
    if kinds := getattr(config, "layer_types", None):
        slides = kinds[layer] == "sliding_attention"
    else:
        rule = families.by_type(config.model_type).slides
        slides = rule is None or rule(config, layer)
    return window if slides else None


def layer_types(config: Any) -> list[str]:
    """Before 4.53, transformers' configs have only the keys that they follow from."""
    if getattr(config, "layer_types", None) or not families.by_type(config.model_type).slides:
        return config.layer_types
    windows = (window_of(config, layer) for layer in range(config.num_hidden_layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


def need_their_own(model_config: Any, arguments: Any) -> bool:
    """On a GPU, whether each layer needs a window of its own, in place of vLLM's one for all.

    vLLM keeps a window by dropping blocks, so its edge may be off by most of a block. If that is a
    small share of it, vLLM's way stays, since a deployment's memory and speed rest on it.
    """
    choice, config = facts_of(model_config).choice, model_config.hf_text_config
    if not choice or choice.holds_hf_model or choice.is_dense:
        return bool(choice and choice.on_backend)
    if _slide_otherwise(config):
        return True
    theirs = model_config.get_sliding_window()
    # A list of windows, as in Mistral's own format, makes vLLM cut the context to the shortest.
    # And from 0.6.5, its class for interleaved layers gives each its own.
    if not isinstance(_declared_window(config) or theirs, int):
        return False
    in_a_ring, block = configs.keeps_windows_in_a_ring(arguments), arguments.block_size or 16
    refused = arguments.enable_prefix_caching or (in_a_ring and arguments.enable_chunked_prefill)
    if theirs and refused:  # by vLLM, beside a window
        return True
    if differ_from_vllms(model_config):
        return True
    theirs = _felt(theirs, model_config)
    if theirs is None or (in_a_ring and theirs % block == 0):
        return False
    if theirs >= _MANY_BLOCKS * block:
        logger.warning(
            "Past %d tokens, vLLM may keep the sliding window of %s only to within a block of %d. "
            "For transformers' exact results, pass disable_sliding_window and a max_model_len.",
            *(theirs, model_config.model, block),
        )
    return theirs < _MANY_BLOCKS * block


def _slide_otherwise(config: Any) -> bool:
    """Whether `layer_types` breaks the family's rule, by which vLLM's class goes from 0.6.5."""
    rule, kinds = families.by_type(config.model_type).slides, getattr(config, "layer_types", None)
    if not (rule and kinds and getattr(config, "interleaved_sliding_window", None)):
        return False
    return any(rule(config, n) != (kind == "sliding_attention") for n, kind in enumerate(kinds))


def differ_from_vllms(model_config: Any) -> bool:
    """Whether some layer's window is not vLLM's one for all."""
    config = model_config.hf_text_config
    own = (window_of(config, layer) for layer in range(config.num_hidden_layers))
    given = (
        None if model_config.disable_sliding_window else model_config.get_hf_config_sliding_window()
    )
    return {_felt(window, model_config) for window in own} != {_felt(given, model_config)}


def _felt(window: int | None, model_config: Any) -> int | None:
    """None for a window that no sequence can fill."""
    return window if isinstance(window, int) and 0 < window < model_config.max_model_len else None


def set_windows(model: Any, model_config: Any) -> None:
    """Give each attention layer its window, unless the model's class gave it one."""
    from vllm_hijack.runtime.gpu.layers import set_window

    from vllm.attention import Attention

    if hasattr(model, "spec_for"):  # a native class, whose layers without one are to have none
        return
    if facts_of(model_config).backend:  # the backend read them from the masks
        for index, layer in enumerate(model.plan.layers):
            set_window(model.attention[index], layer.window)
        return
    anew = _slide_otherwise(model_config.hf_text_config)
    for name, module in model.named_modules():
        if isinstance(module, Attention) and (
            anew or module.impl.sliding_window in (None, (-1, -1))
        ):
            window = window_of(model_config.hf_text_config, layer_index(name))
            set_window(module, _felt(window, model_config))


def keep_class_windows(model: Any, model_config: Any) -> None:
    """From 0.6.5 a class gives its layers their windows. vLLM's paged kernel ignores them."""
    from vllm_hijack.runtime.gpu.layers import backend_of, set_window

    from vllm.attention import Attention

    if getattr(model_config.hf_text_config, "interleaved_sliding_window", None):
        for own in (module for module in model.modules() if isinstance(module, Attention)):
            if backend_of(own.impl) and (window := _felt(own.impl.sliding_window, model_config)):
                set_window(own, window)


def layer_index(name: str) -> int:
    """The layer that a module belongs to. Names count from the first pipeline stage on all."""
    found = re.search(r"\b\d+\b", name)
    return int(found[0]) if found else 0


def _declared_window(config: Any) -> int | None:
    kind = type(config)
    # A key that transformers' own class doesn't declare is a leftover, which its model ignores.
    if kind.__module__.startswith("transformers.models.") and (
        "sliding_window" not in inspect.signature(kind.__init__).parameters
    ):
        return None
    if not getattr(config, "use_sliding_window", True):
        return None
    return getattr(config, "sliding_window", None) or None
