"""Guided decoding in the server."""

from __future__ import annotations

import inspect
from typing import Any

from vllm_hijack import patch
from vllm_hijack.compat.targets import SINCE_063

_OPENAI = "vllm.entrypoints.openai"


@patch(
    "serving.guides",
    "vllm.model_executor.guided_decoding.get_guided_decoding_logits_processor",
    expect=(
        "async (guided_decoding_backend, request, tokenizer)",
        "async (guided_params, tokenizer)",
    ),
)
def guides(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Compile a guide in another process, within a time limit. A plain request needs no backend."""
    from vllm_hijack.runtime.serving import guided

    given = inspect.signature(wrapped).bind(*args, **kwargs).args
    return (guided.from_request if len(given) == 3 else guided.from_params)(*given)


@patch(
    "serving.guide_first",
    (
        f"{_OPENAI}.serving_chat.OpenAIServingChat.create_chat_completion",
        f"{_OPENAI}.serving_completion.OpenAIServingCompletion.create_completion",
    ),
    expect="async (self, request, raw_request)",
    releases=SINCE_063,
)
def guide_first(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Settle a request's guide before the reply begins.

    vLLM compiles it when a stream has already said 200, and drops it from a beam search, and a
    `json_schema` from a completion.
    """
    from vllm_hijack.runtime.serving import guided

    async def create() -> Any:
        try:
            await guided.settle(args[0] if args else kwargs["request"], instance.engine_client)
        except ValueError as error:
            return instance.create_error_response(str(error))
        return await wrapped(*args, **kwargs)

    return create()
