"""vLLM's loader, on the tensors of a GGUF file."""

from __future__ import annotations

from typing import Any

from vllm_hijack.checkpoint.quantised.gguf_file import File
from vllm_hijack.models.weights import Weights

from vllm.model_executor.model_loader.loader import DefaultModelLoader


class Loader(DefaultModelLoader):
    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        return File(model_config.model).tensors()

    _get_all_weights = get_all_weights  # its name before 0.8.5

    def download_model(self, model_config: Any) -> None:
        """The file is a local one."""
