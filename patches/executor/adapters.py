"""Adapters as people save them, and as requests name them."""

from __future__ import annotations

import asyncio
from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.runtime import adapter_folders

_GROUP = "vllm.transformers_utils.tokenizer_group.tokenizer_group.TokenizerGroup"


@around(
    "executor.adapter_tokenizer",
    f"{_GROUP}.get_lora_tokenizer",
    how="decorate",
    needs=Capability.LORA,
)
def tokenizer(original: Any, self: Any, lora_request: Any = None) -> Any:
    """Use the base model's tokenizer for an adapter that has none, as PEFT saves them.

    vLLM means to, but waits for an error that transformers no longer raises.
    """
    return original(self, adapter_folders.for_tokenizer(self.enable_lora and lora_request))


@tokenizer.also(f"{_GROUP}.get_lora_tokenizer_async")
async def tokenizer_async(original: Any, self: Any, lora_request: Any = None) -> Any:
    request = self.enable_lora and lora_request
    if request and not adapter_folders.is_local(str(request.lora_path)):
        return await original(self, await asyncio.to_thread(adapter_folders.for_tokenizer, request))
    return await original(self, adapter_folders.for_tokenizer(request))
