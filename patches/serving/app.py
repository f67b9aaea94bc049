"""The server's HTTP side."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around
from vllm_hijack.serving import tool_calls

_BUILD_APP = "vllm.entrypoints.openai.api_server.build_app"
_CHAT = "vllm.entrypoints.openai.serving_chat.OpenAIServingChat"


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


@around("serving.one_tool_call", f"{_CHAT}.chat_completion_full_generator")
def one_tool_call(original: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Honour `parallel_tool_calls=false`: keep a reply's first tool call only."""
    reply = original(self, request, *args, **kwargs)
    return tool_calls.first_only(reply) if tool_calls.wants_one(request) else reply


@one_tool_call.also(f"{_CHAT}.chat_completion_stream_generator")
def one_streamed(original: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    events = original(self, request, *args, **kwargs)
    return tool_calls.first_only_streamed(events) if tool_calls.wants_one(request) else events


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
