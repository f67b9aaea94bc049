"""Programs that embed vLLM make its configs by themselves, and so go past some of the stages."""

from __future__ import annotations

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any, Callable

from vllm_hijack.core.facts import facts_of

# No model is not Meta's OPT, and vLLM takes no limit on capture for the model's length.
_NONE_MEANS_MORE = ("model", "max_seq_len_to_capture")


def fill_defaults(arguments: Any) -> None:
    """Put its default in place of each of these `EngineArgs` that is None."""
    for field in dataclasses.fields(arguments):
        has_one = field.default is not dataclasses.MISSING and field.name not in _NONE_MEANS_MORE
        if has_one and getattr(arguments, field.name) is None:
            setattr(arguments, field.name, field.default)


def adopt(model_config: Any, complete: Callable[[Any], None]) -> bool:
    """If `hf_config` was replaced, treat the new one as if it had been read. Returns whether.

    The engine gets a copy, since a trainer goes on using its own, and saves it with checkpoints.
    """
    from vllm_hijack.models import resolve
    from vllm_hijack.models.windows import interleave

    from vllm.transformers_utils.config import get_hf_text_config

    facts = facts_of(model_config)
    if facts.chosen_for is None or facts.chosen_for is model_config.hf_config:
        return False
    earlier = model_config.hf_text_config
    model_config.hf_config = config = copy.deepcopy(model_config.hf_config)
    complete(config)
    model_config.hf_text_config = get_hf_text_config(config)
    if hasattr(earlier, "interleaved_sliding_window"):  # from 0.6.5, vLLM's class asks for this
        interleave(model_config.hf_text_config)
    facts.backend = facts.states = facts.cache_counts = facts.own_windows = facts.vision = None
    resolve.settle(model_config)
    facts.hf_config = model_config.hf_config
    return True


def as_arguments(engine: Any) -> Any:
    """Those of the `EngineArgs` that bear on sliding windows, from the configs that they become."""
    scheduler, cache = engine.scheduler_config, engine.cache_config
    return SimpleNamespace(
        block_size=cache.block_size,
        enable_prefix_caching=cache.enable_prefix_caching,
        enable_chunked_prefill=scheduler.chunked_prefill_enabled,
        num_scheduler_steps=scheduler.num_scheduler_steps,
        use_v2_block_manager=getattr(scheduler, "use_v2_block_manager", True),
    )
