"""Fit an engine's config to a model that pools."""

from __future__ import annotations

from typing import Any

from vllm_hijack.core.log import logger
from vllm_hijack.models import recurrent, resolve


def fit(engine: Any) -> None:
    model, scheduler = engine.model_config, engine.scheduler_config
    route = resolve.route_of(model)
    if route.kind == "pooling":
        from vllm_hijack.models.pooling.probe import probe

        probe(route.pooling_class, model)
        scheduler.max_model_len = model.max_model_len
    why = "it pools each text in one step, and keeps no cache"
    recurrent.turn_off(route.architecture, engine, why)
    if scheduler.chunked_prefill_enabled:  # vLLM would pool each chunk as if it were the text
        logger.warning("%s runs without enable_chunked_prefill, because %s.", model.model, why)
        scheduler.chunked_prefill_enabled = False
        scheduler.max_num_batched_tokens = max(
            scheduler.max_num_batched_tokens, model.max_model_len
        )
