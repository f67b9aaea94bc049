"""Keep an error in one request's logits processors to that request."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from vllm_hijack.core.errors import Failed, UnsupportedError
from vllm_hijack.core.log import logger


class Guard:
    """Runs a request's processors. After an error, it only steers the request to its end."""

    def __init__(self, processors: Sequence[Any], last_token: int | None) -> None:
        self._processors = [(p, len(inspect.signature(p).parameters) == 3) for p in processors]
        self._last_token = last_token or 0
        self.failure: Failed | None = None

    def __call__(self, prompt: Sequence[int], output: Sequence[int], logits: Any) -> Any:
        if self.failure is None:
            try:
                row = logits
                for processor, takes_prompt in self._processors:
                    row = processor(prompt, output, row) if takes_prompt else processor(output, row)
                return logits.copy_(row)  # raises here for a result of the wrong kind or shape
            except Exception as error:
                logger.exception("A logits processor failed, so its request ends")
                self.failure = Failed(f"A logits processor failed: {type(error).__name__}: {error}")
        logits.zero_()[self._last_token] = 100
        return logits


def stop_if_failed(sequence: Any, new_characters: int, params: Any) -> bool:
    guard = (params.logits_processors or [None])[0]
    if not (isinstance(guard, Guard) and guard.failure):
        return False
    from vllm.sequence import SequenceStatus  # planning imports this file

    if new_characters:
        sequence.output_text = sequence.output_text[:-new_characters]
    sequence.status, sequence.stop_reason = SequenceStatus.FINISHED_ABORTED, guard.failure
    return True


async def raising_failures(results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """An async request has a caller of its own, which can be told by an exception."""
    try:
        async for result in results:
            for output in result.outputs:
                if isinstance(output.stop_reason, Failed):
                    raise UnsupportedError(str(output.stop_reason))
            yield result
    finally:
        await results.aclose()
