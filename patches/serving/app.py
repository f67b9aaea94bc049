"""The server's HTTP side."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around

_BUILD_APP = "vllm.entrypoints.openai.api_server.build_app"


@around("serving.api_key", _BUILD_APP, required=True)
def api_key(original: Any, args: Any) -> Any:
    """Decide on the API key by the route, in constant time.

    vLLM goes by the URL, so behind `--root-path`, or with a crafted Host header, any key passes.
    """
    from vllm_hijack.serving.api_key import install

    from vllm import envs

    app = original(args)
    if key := envs.VLLM_API_KEY or args.api_key:
        install(app, key)
    return app


@around("serving.gate", _BUILD_APP, outside="serving.api_key")
def gate(original: Any, args: Any) -> Any:
    """Take today's clients' fields, and answer a malformed or oversized request with a 4xx."""
    from vllm_hijack.serving.gate import install

    install(app := original(args))
    return app


@around("serving.responses", _BUILD_APP, requires="serving.gate", outside="serving.gate")
def responses(original: Any, args: Any) -> Any:
    """Serve `/v1/responses`, without stored state."""
    from vllm_hijack.serving.responses.routes import install

    install(app := original(args))
    return app


@around("serving.model_route", _BUILD_APP, outside="serving.responses")
def model_route(original: Any, args: Any) -> Any:
    """Serve `/v1/models/{id}`."""
    from vllm_hijack.serving.model_route import show_model

    app = original(args)
    app.add_route("/v1/models/{name:path}", show_model, ["GET"])
    return app


@around("serving.error_shape", _BUILD_APP, outside="serving.model_route")
def error_shape(original: Any, args: Any) -> Any:
    """Put an error's fields under `error`, where OpenAI's clients look for them."""
    from vllm_hijack.serving.errors import ErrorShape

    app = original(args)
    app.add_middleware(ErrorShape)
    return app


@around(
    "serving.release_port",
    "vllm.executor.multiproc_worker_utils._run_worker_process",
    how="decorate",
    outside="executor.no_orphans",
)
def release_port(original: Any, worker_factory: Any, *args: Any, **kwargs: Any) -> Any:
    """Let the server bind its port. A worker forked while it was reserved would hold it."""
    from vllm_hijack.serving.ports import release_reserved_ports

    release_reserved_ports()
    return original(worker_factory, *args, **kwargs)
