"""Tell a busy engine from a dead one."""

from __future__ import annotations

import os
from typing import Any

from vllm_hijack import patch

# A full batch of a large model takes minutes on a CPU. An hour means that the step is stuck.
_STEP_SECONDS = 3600


@patch(
    "serving.long_steps",
    (
        {"0.6.2": "vllm.engine.multiprocessing.engine.MQLLMEngine.__init__", "0.6.4": ""},
        "vllm.engine.async_llm_engine.ENGINE_ITERATION_TIMEOUT_S",
    ),
    how="decorate",
    expect=("(self, ipc_path, ...)", ""),
)
def long_steps(original: Any) -> Any:
    """Give a step an hour, or `VLLM_ENGINE_ITERATION_TIMEOUT_S`. vLLM gives up after 30 or 60 s."""
    seconds = int(os.environ.get("VLLM_ENGINE_ITERATION_TIMEOUT_S", _STEP_SECONDS))

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.last_alive_threshold = max(self.last_alive_threshold, seconds)

    return init if callable(original) else seconds


@patch(
    "serving.fail_open_requests",
    "vllm.engine.multiprocessing.client.MQLLMEngineClient.run_output_handler_loop",
    expect="async (self)",
)
def fail_open_requests(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Fail `/health` and the open requests if the reader of the engine's output ends in an error.

    It does when the engine's own error can't be unpickled, and every request then hangs.
    """

    async def read() -> None:
        try:
            await wrapped(*args, **kwargs)
        except Exception as error:
            instance._set_errored(error)
            for queue in tuple(instance.output_queues.values()):
                queue.put_nowait(instance.dead_error)

    return read()
