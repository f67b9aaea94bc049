"""Code that comes with a checkpoint."""

from __future__ import annotations

import inspect
from typing import Any

from vllm_hijack import patch

_GET_CONFIG = "vllm.transformers_utils.config.get_config"


@patch(
    "registry.kernel_names",
    _GET_CONFIG,
    expect="(model, trust_remote_code, ...)",
    required=True,
)
def kernel_names(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Without trust, blank the private config keys by which transformers fetches and runs code."""
    from vllm_hijack.models.remote import drop_kernel_names

    config = wrapped(*args, **kwargs)
    if not (args[1] if len(args) > 1 else kwargs["trust_remote_code"]):
        drop_kernel_names(config)
    return config


@patch(
    "registry.download_dir",
    ("vllm.engine.arg_utils.EngineArgs.create_model_config", _GET_CONFIG),
    expect=("(self)", "(model, trust_remote_code, revision, ...)"),
)
def download_dir(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Honour `download_dir` for a model's config and code. vLLM does so for weights only."""
    from vllm_hijack.models import remote

    from vllm.transformers_utils.config import ConfigFormat

    if instance is not None:
        with remote.setting(remote.DOWNLOAD_DIR, instance.download_dir):
            return wrapped(*args, **kwargs)
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    folder = remote.only_in_download_dir(
        str(call.arguments["model"]), call.arguments.get("revision")
    )
    if not folder:
        return wrapped(*args, **kwargs)
    call.arguments["config_format"] = ConfigFormat.HF
    return wrapped(*call.args, **call.kwargs, cache_dir=folder)


@patch(
    "registry.own_code",
    (
        _GET_CONFIG,
        "vllm.transformers_utils.tokenizer.get_tokenizer",
        "transformers.dynamic_module_utils.get_cached_module_file",
    ),
    expect=("(model, ...)", "(tokenizer_name, ...)", "(pretrained_model_name_or_path, ...)"),
)
def own_code(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep apart the code of checkpoints whose folders have the same name."""
    if wrapped.__name__ != "get_cached_module_file":
        from vllm_hijack.models import remote

        with remote.setting(remote.FOR_VLLM, True):
            return wrapped(*args, **kwargs)
    from vllm_hijack.models.remote import under_own_name

    call = inspect.signature(wrapped).bind(*args, **kwargs)
    with under_own_name(call.args[0]) as source:
        return wrapped(source, *call.args[1:], **call.kwargs)
