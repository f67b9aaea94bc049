"""Keep an error in one request's logits processors to that request."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Collection, Sequence
from concurrent.futures import Future
from typing import Any

from vllm_hijack.core.errors import Failed, UnsupportedError
from vllm_hijack.core.log import logger


class Guard:
    """Runs a request's processors. After an error, it only steers the request to its end."""

    def __init__(
        self, params: Any, last_token: int | None, width: int, local: bool, tokenizer: Any
    ) -> None:
        """`width` is that of the logits. `local` is false where another process samples."""
        known = width, tokenizer, params.all_stop_token_ids
        own = [
            p.followed(*known) if hasattr(p, "followed") else p for p in params.logits_processors
        ]
        self._processors = [(p, len(inspect.signature(p).parameters) == 3) for p in own]
        self._last_token, self._local = last_token or 0, local
        self._min_tokens, self._stops = params.min_tokens, list(params.all_stop_token_ids)
        #: Guided decoding whose masks another thread or process makes ahead of the step.
        self.guide: Any = next((p for p in own if hasattr(p, "masks")), None)
        self.failure: Failed | None = None
        self.__signature__ = inspect.signature(self.__call__)  # which vLLM asks for at every step

    def order(self, outputs: Collection[tuple[int, ...]]) -> list[Future[bytes]]:
        """Have the masks made that follow these outputs. Returns those that are newly ordered."""
        return [] if self.failure else self.guide.order(outputs)

    @property
    def masks(self) -> Collection[Future[bytes]]:
        return self.guide.masks.values()

    def is_ready(self) -> bool:
        if not all(mask.done() for mask in self.masks):
            return False
        if error := next(filter(None, (mask.exception() for mask in self.masks)), None):
            self.failure = Failed(str(error))
        return True

    def __call__(self, prompt: Sequence[int], output: Sequence[int], logits: Any) -> Any:
        if self.failure is None:
            try:
                return self._process(prompt, output, logits)
            except Exception as error:
                if not self._local:  # the engine would never hear of it, and send the placeholder
                    raise
                logger.exception("A logits processor failed, so its request ends")
                self.failure = Failed(f"A logits processor failed: {type(error).__name__}: {error}")
        logits.zero_()[self._last_token] = 100
        return logits

    def _process(self, prompt: Sequence[int], output: Sequence[int], logits: Any) -> Any:
        row = logits
        for processor, takes_prompt in self._processors:
            row = processor(prompt, output, row) if takes_prompt else processor(output, row)
        # Only where settings can clash, since a GPU must wait for the check.
        may_clash = self._local and (len(output) < self._min_tokens or len(self._processors) > 1)
        kind = getattr(row, "shape", None), getattr(row, "device", None)
        if may_clash or kind != (logits.shape, logits.device):
            row = logits.copy_(row)  # raises here for a result of the wrong kind or shape
        if may_clash and go_on(self._min_tokens, self._stops, output, row).isneginf().all():
            raise UnsupportedError(
                "min_tokens, allowed_token_ids and guided decoding together leave no token to "
                "choose. Go without one of them."
            )
        return row


def go_on(min_tokens: int, stops: list[int], output: Sequence[int], logits: Any) -> Any:
    if len(output) < min_tokens:
        logits[stops] = float("-inf")
    return logits


def guard_of(params: Any) -> Any:
    first = params.logits_processors[0] if params and params.logits_processors else None
    return first if isinstance(first, Guard) else None


def stop_if_failed(sequence: Any, new_characters: int, params: Any) -> bool:
    if not ((guard := guard_of(params)) and guard.failure):
        return False
    from vllm.sequence import SequenceStatus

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
