"""A checkpoint's config and tokenizer."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import Any

from vllm_hijack import patch
from vllm_hijack.compat import configs

# Set while vLLM reads a checkpoint. The program's own use of transformers stays as it was.
_READING: ContextVar[bool] = ContextVar("reading", default=False)


def _reading(read: Any, args: Any, kwargs: Any) -> Any:
    token = _READING.set(True)
    try:
        return read(*args, **kwargs)
    finally:
        _READING.reset(token)


@patch(
    "config.normalise",
    "vllm.transformers_utils.config.get_config",
    expect="(model, trust_remote_code, revision, code_revision, ...)",
)
def normalise(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Spell the config as vLLM's classes read it. Newer transformers drops or renames keys."""
    from vllm_hijack.models.config import normalise

    given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
    given.update(kwargs)  # from 0.6.4 the rope arguments are among **kwargs
    overrides = {key: given[key] for key in ("rope_scaling", "rope_theta") if given.get(key)}
    config = normalise(_reading(wrapped, args, kwargs), overrides)
    configs.name_rope_kinds(config)
    return config


@patch(
    "config.spelling",
    "transformers.configuration_utils.PretrainedConfig.from_dict",
    expect="(cls, config_dict, **kwargs)",
)
def spelling(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Read `rope_parameters` and transformers 5's other keys, which older classes pass over."""
    if not (_READING.get() and args) or kwargs.get("return_unused_kwargs"):
        return wrapped(*args, **kwargs)
    from vllm_hijack.models.spelling import build_config

    return build_config(instance, args[0], lambda settings: wrapped(settings, **kwargs))


@patch(
    "config.tokenizer",
    "vllm.transformers_utils.tokenizer.get_tokenizer",
    expect="(tokenizer_name, *args, ...)",
)
def tokenizer(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Mend vLLM's tokenizers. ChatGLM's predates the `padding_side` that transformers passes."""
    from vllm_hijack.models.tokenizer import accept_padding_side

    return accept_padding_side(_reading(wrapped, args, kwargs))


@patch(
    "config.tokenizer_files",
    "transformers.models.auto.tokenization_auto.AutoTokenizer.from_pretrained",
    expect="(cls, pretrained_model_name_or_path, *inputs, **kwargs)",
)
def tokenizer_files(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Load a tokenizer that a newer transformers saved, with the same ids and chat template."""
    if not (_READING.get() and args):
        return wrapped(*args, **kwargs)
    from vllm_hijack.models.tokenizer import load_tokenizer

    return load_tokenizer(wrapped, *args, **kwargs)


@patch(
    "config.optional_files",
    "vllm.transformers_utils.config.file_or_path_exists",
    expect="(model, config_name, ...)",
    releases="0.6.4",
)
def optional_files(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> bool:
    """Load a model through a Hub mirror that answers a plain 404.

    vLLM asks for sentence-transformers' files of every model, and knows only the Hub's own "no".
    """
    from huggingface_hub.utils import HfHubHTTPError

    try:
        return wrapped(*args, **kwargs)
    except HfHubHTTPError as error:
        if getattr(error.response, "status_code", None) != 404:
            raise
        return False
