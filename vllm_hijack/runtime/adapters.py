"""The parts of a PEFT adapter's config that vLLM does not read."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import UnsupportedError

# Options that make an adapter more than a low-rank update of the base model's weights.
_BEYOND_LORA = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
)


def read_config(folder: str) -> dict[str, Any]:
    """The adapter's config. Raises UnsupportedError if vLLM can't apply the adapter."""
    path = Path(folder, "adapter_config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UnsupportedError(
            f"{path} can't be read: {error}. Give a folder that PEFT's save_pretrained wrote."
        ) from error
    used = [option for option in _BEYOND_LORA if config.get(option)]
    for option, plain in (("peft_type", "LORA"), ("bias", "none")):
        if (config.get(option) or plain) != plain:
            used.append(f"{option}={config[option]}")
    if used:
        raise UnsupportedError(
            f"The adapter {folder} uses {', '.join(used)}, which vLLM can't apply. Merge it into "
            "the model with PEFT's merge_and_unload, and serve that."
        )
    return config


def rescale(adapter: Any, config: dict[str, Any]) -> None:
    """vLLM scales each module by `lora_alpha / r`. Give each the scale that PEFT gives it."""
    applied = config["lora_alpha"] / config["r"]
    for name, module in adapter.loras.items():
        rank = module.lora_a.shape[1]
        patterns = (config.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name))
        alpha = next(matches, config["lora_alpha"])
        wanted = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if wanted != applied:
            module.lora_b *= wanted / applied
        module.rank = rank
        adapter.rank = max(adapter.rank, rank)
