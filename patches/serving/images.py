"""Images, and the other media that a prompt may come with."""

from __future__ import annotations

import asyncio
from typing import Any

from vllm_hijack import around
from vllm_hijack.runtime import placeholders
from vllm_hijack.serving import images

_RUNNER = "vllm.worker.model_runner"

on_arrival = around(
    "serving.images",
    "vllm.inputs.registry.InputRegistry.process_input",
    how="decorate",
    reason="""Refuse on arrival images that don't match their placeholders, or can't be processed.

    vLLM finds out in a step, and the engine dies.""",
)(images.process_input)

in_steps = around(
    "executor.image_steps",
    f"{_RUNNER}.ModelInputForGPUBuilder._compute_multi_modal_input",
    how="decorate",
    outside="platform.cuda_literals",
    reason="""Put an image into its own placeholders, once.

    vLLM sends it again with later chunks and with decode steps, and takes a generated token for a
    placeholder. Either ends the engine.""",
)(placeholders.add_to_step)
in_steps.also(f"{_RUNNER}.GPUModelRunnerBase.load_model")(placeholders.load_model)


@around(
    "executor.whole_images",
    "vllm.core.scheduler.Scheduler._get_num_new_tokens",
    how="decorate",
    requires="serving.images",
)
def whole_images(
    self: Any, seq_group: Any, status: Any, enable_chunking: bool, budget: Any, *, original: Any
) -> int:
    """With chunked prefill, let a prompt wait for a step that has room for all of its images."""
    count = original(self, seq_group, status, enable_chunking, budget)
    if enable_chunking and status._name_ == "WAITING":
        return count if count >= placeholders.first_chunk(seq_group.seqs[0]) else 0
    return count


@around("serving.image_decoding", "vllm.multimodal.utils.async_fetch_image")
async def image_decoding(original: Any, image_url: str, *args: Any, **kwargs: Any) -> Any:
    """Decode an image that came within the request on a thread. A large one takes seconds."""
    if not image_url.startswith("data:"):  # vLLM's HTTP client belongs to this event loop
        return await original(image_url, *args, **kwargs)
    return await asyncio.to_thread(lambda: asyncio.run(original(image_url, *args, **kwargs)))
