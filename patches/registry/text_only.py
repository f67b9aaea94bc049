"""Multimodal checkpoints of which only the language model runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from vllm_hijack import Capability, patch
from vllm_hijack.core.errors import UnsupportedError

_CHAT = "vllm.entrypoints.chat_utils"


def _refuse(model_config: Any, modalities: Iterable[str]) -> None:
    if not model_config.is_multimodal_model:
        raise UnsupportedError(
            f"{model_config.served_model_name} is served for text only, and this request has "
            f"{' and '.join(modalities)} input. Send text alone."
        )


@patch(
    "registry.text_only",
    "vllm.engine.llm_engine.LLMEngine._validate_model_inputs",
    expect="(self, inputs)",
    fixed_in="0.6.4",
)
def text_only(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuse on arrival an image for a model that takes none. In a step it stops the engine."""
    if data := (args[0] if args else kwargs["inputs"]).get("multi_modal_data"):
        _refuse(instance.model_config, data)
    return wrapped(*args, **kwargs)


@patch(
    "registry.text_only_chat",
    (
        f"{_CHAT}.MultiModalContentParser.parse_image",
        f"{_CHAT}.AsyncMultiModalContentParser.parse_image",
    ),
    expect="(self, image_url)",
)
def text_only_chat(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuse such an image in a chat too, before fetching it. vLLM says "Unknown model type"."""
    _refuse(instance._tracker._model_config, ["image"])
    return wrapped(*args, **kwargs)


@patch(
    "registry.adapter_names",
    "vllm.lora.models.LoRAModelManager._add_adapter",
    expect="(self, lora)",
    needs=Capability.LORA,
)
def adapter_names(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Name an adapter's modules as a native class does. vLLM silently drops those it can't find."""
    adapter = args[0] if args else kwargs["lora"]
    if own_name := getattr(instance.model, "own_name", None):
        renamed = {own_name(name): module for name, module in adapter.loras.items()}
        adapter.loras = {name: module for name, module in renamed.items() if name}
    return wrapped(*args, **kwargs)
