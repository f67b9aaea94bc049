"""What the native classes, Qwen3 and Gemma 3, need of an engine's config."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch
from vllm_hijack.compat import configs, registry
from vllm_hijack.compat.targets import ENGINE_CONFIG_MADE


@patch(
    "config.native_classes",
    "vllm.transformers_utils.config.get_config",
    expect="(model, trust_remote_code, ...)",
)
def native_classes(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Read the configs of Qwen3 and Gemma 3, even on a transformers that is older than they are."""
    from vllm_hijack.models.native.configs import lent_to_transformers, with_text_dtype

    with lent_to_transformers():
        return with_text_dtype(wrapped(*args, **kwargs))


@patch("config.native_prepare", ENGINE_CONFIG_MADE, expect="(self)")
def native_prepare(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Tell a native class `max_model_len`, and let it refuse before any worker starts."""
    from vllm_hijack.models.native.engine import prepare

    wrapped(*args, **kwargs)
    if configs.is_whole(instance) and registry.builds_torch_model(instance):
        prepare(instance)


@patch("config.native_windows", "vllm.config.ModelConfig.get_sliding_window", expect="(self)")
def native_windows(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep every block for a native class. Its layers have their own windows, on a GPU too."""
    from vllm_hijack.models.native.engine import is_native

    return None if is_native(instance) else wrapped(*args, **kwargs)


@patch("config.gemma3_context", "vllm.config._get_and_verify_max_len", expect="(hf_config, ...)")
def gemma3_context(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep Gemma 3 to its context. vLLM multiplies it by a rope factor that it already includes."""
    from vllm_hijack.models.native.engine import for_context_length

    def derive(hf_config: Any, *more: Any, **named: Any) -> Any:
        return wrapped(for_context_length(hf_config), *more, **named)

    return derive(*args, **kwargs)


@patch("config.gemma3_dtype", "vllm.config._get_and_verify_dtype", expect="(config, dtype)")
def gemma3_dtype(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep Gemma 3 out of float16, in which it overflows. vLLM falls back on that."""
    from vllm_hijack.models.native.engine import safe_dtype

    def choose(config: Any, dtype: Any) -> Any:
        return safe_dtype(wrapped, config, dtype)

    return choose(*args, **kwargs)
