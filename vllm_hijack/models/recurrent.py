"""Fit an engine's config to a model that carries a state from token to token."""

from __future__ import annotations

from typing import Any

from vllm_hijack import layer
from vllm_hijack.compat import configs
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import States, facts_of
from vllm_hijack.core.log import logger


def fit(name: str, engine: Any, state_bytes: int) -> None:
    """`state_bytes` is what one sequence takes on one worker."""
    model, parallel = engine.model_config, engine.parallel_config
    if layer.active_profile().supports(Capability.STATIC_SHAPES):
        raise UnsupportedError(
            f"{name} can't run in static shapes, because it has recurrent layers. Use a profile "
            "without them."
        )
    # Each stage of a pipeline has a batch of its own under way.
    slots = engine.scheduler_config.max_num_seqs * parallel.pipeline_parallel_size
    states = facts_of(model).states = States(state_bytes, slots)
    if not configs.tell_of_requests(model, parallel):
        raise UnsupportedError(
            f"{name} has recurrent layers, which need the patch registry.backend_cache. "
            "`vllm-hijack plan` says why it was left out."
        )
    size = states.nbytes / 2**20
    logger.info("%s keeps up to %.1f MiB of recurrent state, for %d sequences.", name, size, slots)
    turn_off(name, engine, "its recurrent state can't be shared, taken back or run ahead")


def turn_off(name: str, engine: Any, why: str) -> None:
    """These only save time, so the model gives the same answers without them."""
    scheduler = engine.scheduler_config
    settings = {
        "enable_prefix_caching": engine.cache_config.enable_prefix_caching,
        "speculative_model": engine.speculative_config,
        "num_scheduler_steps": scheduler.num_scheduler_steps > 1,
    }
    if asked := [setting for setting, value in settings.items() if value]:
        logger.warning("%s runs without %s, because %s.", name, " or ".join(asked), why)
        engine.cache_config.enable_prefix_caching = False
        vars(engine)["speculative_config"] = None  # the config is frozen
        scheduler.num_scheduler_steps, scheduler.num_lookahead_slots = 1, 0
