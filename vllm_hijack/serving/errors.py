"""Errors in the shape that OpenAI's clients parse: an object under `error`."""

from __future__ import annotations

import json
from http.client import responses
from typing import Any

from vllm_hijack.serving.api_key import is_api


class ErrorShape:
    """ASGI middleware. vLLM 0.6 has the error's fields at the top, and they stay there too."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http" or not is_api(scope):
            return await self._app(scope, receive, send)
        start: dict[str, Any] = {}
        raw = bytearray()

        async def reshaping(message: dict[str, Any]) -> None:
            if message.get("status", 0) >= 400:
                return start.update(message)
            if not start:
                return await send(message)
            raw.extend(message.get("body", b""))
            if not message.get("more_body"):
                headers, body = _reshaped(start["status"], start.get("headers", []), bytes(raw))
                await send({**start, "headers": headers})
                await send({**message, "body": body})

        await self._app(scope, receive, reshaping)


def _reshaped(status: int, headers: list[Any], raw: bytes) -> tuple[list[Any], bytes]:
    try:
        given = {**json.loads(raw or b"{}")}
    except (ValueError, TypeError):  # some middleware's own page
        return headers, raw
    if isinstance(given.get("error"), dict):
        return headers, raw
    phrase = responses.get(status, "Error")
    error = {
        "message": str(given.get("message") or given.get("error") or given.get("detail") or phrase),
        "type": given.get("type") or f"{phrase.replace(' ', '').removesuffix('Error')}Error",
        "param": given.get("param"),
        "code": status,
    }
    body = json.dumps({**given, "error": error}).encode()
    own = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
    return [*(pair for pair in headers if pair[0] not in own), *own.items()], body
