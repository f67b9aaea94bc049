"""The API key, decided on the route and compared in constant time."""

from __future__ import annotations

import hashlib
import hmac
from typing import Any

from starlette.middleware import Middleware
from starlette.responses import JSONResponse


class ApiKey:
    """ASGI middleware. It reads the path that the router reads, never the URL or Host."""

    def __init__(self, app: Any, key: str) -> None:
        self._app = app
        self._expected = hashlib.sha256(f"Bearer {key}".encode()).digest()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["method"] != "OPTIONS" and is_api(scope):
            given = next((v for k, v in scope["headers"] if k == b"authorization"), b"")
            # Digests, so that the time doesn't give the key's length away either.
            if not hmac.compare_digest(hashlib.sha256(given).digest(), self._expected):
                return await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        await self._app(scope, receive, send)


def route_paths(scope: dict[str, Any]) -> tuple[str, str]:
    """The paths that the router may match: a proxy may or may not have taken the root path off."""
    return scope["path"], scope["path"].removeprefix((scope.get("root_path") or "").rstrip("/"))


def is_api(scope: dict[str, Any]) -> bool:
    return any(path.startswith("/v1") or is_added(scope, path) for path in route_paths(scope))


def is_added(scope: dict[str, Any], path: str) -> bool:
    """Whether it is one of the routes for pooling. Most are outside `/v1`, and run the model."""
    return path in getattr(getattr(scope.get("app"), "state", None), "added_routes", ())


def install(app: Any, key: str) -> None:
    """Take the place of vLLM's check, so that `--middleware` still comes before it."""
    layers = app.user_middleware
    for index, entry in enumerate(layers):
        options = getattr(entry, "kwargs", None) or getattr(entry, "options", {})
        if getattr(options.get("dispatch"), "__name__", "") == "authentication":
            layers[index] = Middleware(ApiKey, key=key)
            return
    layers.insert(0, Middleware(ApiKey, key=key))
