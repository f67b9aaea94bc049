"""Cut a model into pipeline stages, by leaving the other stages' layers out.

Every stage keeps the embedding and runs the model's own forward. So whatever a layer takes from the
tokens or their positions is at hand, and only the hidden state has to travel.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from vllm_hijack.models.backend.packed import Stop
from vllm_hijack.models.backend.plan import Pipeline

from vllm.model_executor.models.utils import PPMissingLayer

#: The hidden states that the stage before has sent.
RECEIVED: ContextVar[Tensor | None] = ContextVar("received", default=None)


class Absent(PPMissingLayer):
    """In the place of a module that this worker never runs."""

    def __init__(self, module: nn.Module, results: int = 0, is_later: bool = False) -> None:
        super().__init__()
        # The model's loop may ask a layer of what kind it is.
        for key, value in vars(module).items():
            if key[0] != "_" and key != "forward":
                setattr(self, key, value)
        self._results, self._is_later = results, is_later

    def forward(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_later:
            raise Stop(hidden_states)
        received = RECEIVED.get()
        assert received is not None
        hidden = received[None].to(hidden_states.dtype)
        return (hidden, *[None] * (self._results - 1)) if self._results else hidden


def cut(model: Any, pipeline: Pipeline, stage: int) -> None:
    stack, (start, end) = model.get_submodule(pipeline.stack), pipeline.stages[stage]
    for index in (*range(start), *range(end, len(stack))):
        stack[index] = Absent(stack[index], pipeline.results, is_later=index >= end)
