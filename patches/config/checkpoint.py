"""A checkpoint's config."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch


@patch(
    "config.normalise",
    "vllm.transformers_utils.config.get_config",
    expect="(model, trust_remote_code, ...)",
)
def normalise(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Spell the config as vLLM's classes read it. Newer transformers drops or renames keys."""
    from vllm_hijack.models.config import normalise

    return normalise(wrapped(*args, **kwargs))
