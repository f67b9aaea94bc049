"""The server's replies, streamed and not."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import replies

_CHAT = "vllm.entrypoints.openai.serving_chat.OpenAIServingChat"
_COMPLETION = "vllm.entrypoints.openai.serving_completion.OpenAIServingCompletion"

alike = around(
    "serving.replies",
    f"{_COMPLETION}.request_output_to_completion_response",
    reason="""Make a stream add up to the unstreamed reply, and write both for any request.

    vLLM fails on `max_tokens: null` and on a streamed `echo`. In a stream it repeats a choice's
    end, puts `usage` in every chunk, and miscounts that and `text_offset`.""",
)(replies.completion)
alike.also(f"{_COMPLETION}.completion_stream_generator")(replies.completion_stream)
alike.also(f"{_CHAT}.chat_completion_full_generator")(replies.chat)
alike.also(f"{_CHAT}.chat_completion_stream_generator")(replies.chat_stream)

status_first = around(
    "serving.status_first",
    (f"{_CHAT}.create_chat_completion", f"{_COMPLETION}.create_completion"),
    outside="serving.guide_first",
    reason="Refuse a stream's adapter or image with a 400, and not with an event after a 200.",
)(replies.once_accepted)


@around(
    "serving.unreadable_messages",
    (
        "vllm.entrypoints.openai.serving_tokenization.OpenAIServingTokenization.create_tokenize",
        {"0.6.4": "vllm.entrypoints.openai.serving_engine.OpenAIServing._preprocess_chat"},
    ),
)
async def unreadable_messages(original: Any, self: Any, request: Any, *a: Any, **k: Any) -> Any:
    """Answer 400, and not 500, for messages that vLLM's parser or the chat template can't take."""
    try:
        return await original(self, request, *a, **k)
    except ValueError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise UnsupportedError(f"messages can't be made into a prompt: {cause}") from error
