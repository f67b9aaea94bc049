"""Pickles, read and written."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from vllm_hijack import patch
from vllm_hijack.core import settings
from vllm_hijack.core.errors import UnsupportedError

_WEIGHTS = "vllm.model_executor.model_loader.weight_utils"
# torch reads this at every load, and it overrules the caller.
_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}


def _refuse_if_strict(what: object) -> None:
    if settings.is_on(settings.STRICT):
        raise UnsupportedError(
            f"{what} is pickled, and {settings.STRICT} allows only safetensors. Convert it."
        )


@patch(
    "serving.pickled_weights",
    (f"{_WEIGHTS}.pt_weights_iterator", f"{_WEIGHTS}.np_cache_weights_iterator"),
    expect=("(hf_weights_files)", "(model_name_or_path, cache_dir, hf_folder, hf_weights_files)"),
)
def pickled_weights(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Load a pickled checkpoint with `weights_only`, or refuse it under `VLLM_HIJACK_STRICT`."""
    _refuse_if_strict((args[-1] if args else kwargs["hf_weights_files"])[0])
    weights = wrapped(*args, **kwargs)

    def take() -> Any:
        with settings.exported(_WEIGHTS_ONLY):
            return next(weights, None)

    return iter(take, None)


@patch(
    "serving.pickled_adapters",
    (
        "vllm.lora.models.LoRAModel.from_local_checkpoint",
        "vllm.prompt_adapter.utils.load_peft_weights",
    ),
    expect=("(cls, lora_dir, ...)", "(model_id, ...)"),
)
def pickled_adapters(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Load a pickled adapter with `weights_only`, or refuse it under `VLLM_HIJACK_STRICT`."""
    folder = Path(inspect.signature(wrapped).bind(*args, **kwargs).args[0])
    for name in ("adapter_model", "new_embeddings"):
        if (folder / f"{name}.bin").exists() and not (folder / f"{name}.safetensors").exists():
            _refuse_if_strict(folder / f"{name}.bin")
    with settings.exported(_WEIGHTS_ONLY):
        return wrapped(*args, **kwargs)


@patch(
    "serving.no_prompt_dumps",
    "vllm.worker.model_runner.ModelRunner.execute_model",
    how="replace",
    expect=("8400bb326c53", "6d43ff6f9bf8", "5bbe7e64123a"),
)
def no_prompt_dumps(original: Any) -> Any:
    """Write no batch, with its users' prompts, to the temp folder when a step fails.

    Skip this patch to get vLLM's dumps.
    """
    import torch

    # The method is taken from under its decorators, so the layer may be switched on late.
    return torch.inference_mode()(inspect.unwrap(original))
