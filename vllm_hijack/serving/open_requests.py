"""End the requests that are open, each with an error that its client can read."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass
from typing import Any, Callable

from starlette.responses import JSONResponse

_DONE = b"data: [DONE]\n\n"
_CANCEL_SECONDS = 1.0


@dataclass(frozen=True)
class Ending:
    """The fields of vLLM's `ErrorResponse`."""

    message: str
    type: str
    code: int
    object: str = "error"
    param: None = None


class _Reply:
    """Passes a handler's reply on until the request is ended, and then finishes it."""

    def __init__(self, send: Any, look: Callable[[], None]) -> None:
        self._send, self._look = send, look
        self._started = self._is_stream = self._said_all = self._closed = False
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()

    @property
    def can_end(self) -> bool:
        """A plain reply that is on its way is whole already."""
        return not self._closed and (self._is_stream or not self._started)

    async def send(self, message: dict[str, Any]) -> None:
        self._look()  # vLLM would report a ValueError that ended the engine as the client's fault
        if self.ending.done():
            return
        await self._send(message)
        if message["type"] == "http.response.start":
            kind = dict(message.get("headers", ())).get(b"content-type", b"")
            self._started, self._is_stream = True, kind.startswith(b"text/event-stream")
        elif message["type"] == "http.response.body":
            self._said_all |= message.get("body", b"").endswith(_DONE)
            self._closed = not message.get("more_body")

    async def end(self, scope: dict[str, Any], receive: Any) -> None:
        error = vars(self.ending.result())
        if not self._started:
            await JSONResponse(error, error["code"])(scope, receive, self._send)
        elif not self._closed:
            event = f"data: {json.dumps({'error': error})}\n\n".encode() + _DONE
            await self._send(
                {"type": "http.response.body", "body": b"" if self._said_all else event}
            )


class OpenRequests:
    def __init__(self, look: Callable[[], None]) -> None:
        """`look` is called before anything is sent, and may call `end`."""
        self._look = look
        self._replies: set[_Reply] = set()

    def __len__(self) -> int:
        return len(self._replies)

    def end(self, ending: Ending) -> None:
        for reply in self._replies:
            if reply.can_end and not reply.ending.done():
                reply.ending.set_result(ending)

    async def handle(self, app: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
        reply = _Reply(send, self._look)
        handler = asyncio.ensure_future(app(scope, receive, reply.send))
        self._replies.add(reply)
        try:
            await asyncio.wait([handler, reply.ending], return_when=asyncio.FIRST_COMPLETED)
            self._look()
            if not reply.ending.done():
                return await handler
            # The client hears first, because a handler may be slow to give up.
            handler.cancel()
            handler.add_done_callback(lambda task: task.cancelled() or task.exception())
            await reply.end(scope, receive)
            await asyncio.wait([handler], timeout=_CANCEL_SECONDS)
        finally:
            self._replies.discard(reply)
            handler.cancel()


class Tracking:
    """ASGI middleware that enters each request in `requests`."""

    def __init__(self, app: Any, requests: OpenRequests) -> None:
        self._app, self._requests = app, requests

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        await self._requests.handle(self._app, scope, receive, send)
