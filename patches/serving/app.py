"""The server's HTTP side."""

from __future__ import annotations

from typing import Any

from vllm_hijack import patch

_BUILD_APP = "vllm.entrypoints.openai.api_server.build_app"
_CHAT = "vllm.entrypoints.openai.serving_chat.OpenAIServingChat"


@patch("serving.api_key", _BUILD_APP, expect="(args)", required=True)
def api_key(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Decide on the API key by the route, in constant time.

    vLLM goes by the URL, so behind `--root-path`, or with a crafted Host header, any key passes.
    """
    from vllm_hijack.runtime.serving.api_key import install

    from vllm import envs

    app = wrapped(*args, **kwargs)
    if key := envs.VLLM_API_KEY or (args[0] if args else kwargs["args"]).api_key:
        install(app, key)
    return app


@patch("serving.gate", _BUILD_APP, expect="(args)")
def gate(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Take today's clients' fields, and answer a malformed or oversized request with a 4xx."""
    from vllm_hijack.runtime.serving.gate import install

    app = wrapped(*args, **kwargs)
    install(app)
    return app


@patch(
    "serving.one_tool_call",
    (f"{_CHAT}.chat_completion_full_generator", f"{_CHAT}.chat_completion_stream_generator"),
    expect="async (self, request, ...)",
)
def one_tool_call(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Honour `parallel_tool_calls=false`: keep a reply's first tool call only."""
    from vllm_hijack.runtime.serving import tool_calls

    reply = wrapped(*args, **kwargs)
    if not tool_calls.wants_one(args[0] if args else kwargs["request"]):
        return reply
    streamed = hasattr(reply, "__aiter__")
    return tool_calls.first_only_streamed(reply) if streamed else tool_calls.first_only(reply)


@patch(
    "serving.release_port",
    "vllm.executor.multiproc_worker_utils._run_worker_process",
    how="decorate",
    expect="(worker_factory, ...)",
)
def release_port(original: Any) -> Any:
    """Let the server bind its port. A worker forked while it was reserved would hold it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        from vllm_hijack.runtime.serving.ports import release_reserved_ports

        release_reserved_ports()
        return original(*args, **kwargs)

    return run
