"""`parallel_tool_calls=false`, which vLLM accepts and ignores."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator
from typing import Any


def wants_one(request: Any) -> bool:
    # vLLM's default is false and OpenAI's true, so only what the client said counts.
    return (
        "parallel_tool_calls" in request.model_fields_set and request.parallel_tool_calls is False
    )


def first_only(response: Any) -> Any:
    if isinstance(response, AsyncGenerator):
        return first_only_streamed(response)
    for choice in getattr(response, "choices", ()):
        del choice.message.tool_calls[1:]
    return response


async def first_only_streamed(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    try:
        async for event in events:
            if '"tool_calls"' in event:
                chunk = json.loads(event.removeprefix("data: "))
                for delta in (choice["delta"] for choice in chunk.get("choices", ())):
                    if delta.get("tool_calls"):
                        delta["tool_calls"] = [c for c in delta["tool_calls"] if c["index"] == 0]
                event = f"data: {json.dumps(chunk)}\n\n"
            yield event
    finally:
        await events.aclose()
