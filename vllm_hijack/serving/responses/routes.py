"""The routes under `/v1/responses`. The gate has checked the body, and made it a chat's."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from vllm_hijack.serving import pieces
from vllm_hijack.serving.fields import Body
from vllm_hijack.serving.responses.events import Response
from vllm_hijack.serving.responses.request import GIVEN, ROUTE, refuse_stored

from vllm.entrypoints.openai import protocol


def install(app: Any) -> None:
    app.add_route(ROUTE, _create, ["POST"])
    app.add_route(f"{ROUTE}/{{rest:path}}", _stored, ["GET", "POST", "DELETE"])


async def _stored(request: Request) -> None:
    refuse_stored(f"A route beneath {ROUTE}")


async def _create(request: Request) -> Any:
    given, serving = request.scope[GIVEN], request.app.state.openai_serving_chat
    chat = protocol.ChatCompletionRequest(**await request.json())
    chunks = await serving.create_chat_completion(chat, request)
    if isinstance(chunks, protocol.ErrorResponse):
        return JSONResponse(chunks.model_dump(), chunks.code)
    tokenizer = await serving.engine_client.get_tokenizer(None)
    response = Response(given, chat.model, lambda text: len(tokenizer.encode(text)))
    if given.get("stream"):
        lines = (_line(event) async for event in _events(response, chunks))
        return StreamingResponse(lines, media_type="text/event-stream")
    try:
        async for _ in _events(response, chunks):
            pass
    except asyncio.CancelledError:  # which is how vLLM says that the client has gone
        raise ValueError("Client disconnected") from None
    if error := response.body["error"]:
        raise ValueError(error["message"])
    return JSONResponse(response.body)


async def _events(
    response: Response, chunks: AsyncGenerator[str, None]
) -> AsyncGenerator[Body, None]:
    try:
        for event in response.begin():
            yield event
        async for chunk in chunks:
            if chunk.startswith("data: {"):
                for event in response.take(json.loads(chunk.removeprefix("data: "))):
                    yield event
        for event in response.end():
            yield event
    finally:
        await chunks.aclose()


def _line(event: Body) -> str:
    return f"event: {event['type']}\ndata: {pieces.dumps(event)}\n\n"
