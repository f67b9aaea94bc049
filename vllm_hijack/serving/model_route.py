"""`GET /v1/models/{id}`."""

from __future__ import annotations

import json

from starlette.requests import Request
from starlette.responses import JSONResponse

from vllm_hijack.core.errors import shorten

from vllm.entrypoints.openai import api_server, protocol


async def show_model(request: Request) -> JSONResponse:
    name, every = request.path_params["name"], await api_server.show_available_models(request)
    if not name:  # the list's own route, with a slash at its end
        return every
    for card in json.loads(every.body)["data"]:
        if card["id"] == name:
            return JSONResponse(card)
    message = f"The model {shorten(name)} does not exist. /v1/models lists those that do."
    error = protocol.ErrorResponse(message=message, type="NotFoundError", code=404)
    return JSONResponse(error.model_dump(), error.code)
