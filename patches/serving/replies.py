"""The server's replies, streamed and not."""

from __future__ import annotations

from vllm_hijack import around
from vllm_hijack.serving import replies

_CHAT = "vllm.entrypoints.openai.serving_chat.OpenAIServingChat"
_COMPLETION = "vllm.entrypoints.openai.serving_completion.OpenAIServingCompletion"

alike = around(
    "serving.replies",
    f"{_COMPLETION}.request_output_to_completion_response",
    outside="serving.one_tool_call",
    reason="""Make a stream add up to the unstreamed reply, and write both for any request.

    vLLM fails on `max_tokens: null` and on a streamed `echo`. In a stream it repeats a choice's
    end, and miscounts `usage` and `text_offset`.""",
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
