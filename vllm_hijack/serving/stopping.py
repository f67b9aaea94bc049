"""How the server ends: on a signal, and when its engine dies.

On a signal vLLM ends the engine first, and then waits for ever for the requests that needed it.
It notices a dead engine only through a request, and then exits with status 0.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from vllm_hijack.core.errors import HijackError
from vllm_hijack.core.log import logger
from vllm_hijack.core.settings import DRAIN_SECONDS, SERVER_PID, exported, number
from vllm_hijack.runtime import processes
from vllm_hijack.serving.open_requests import Ending, OpenRequests, Tracking

from vllm import envs

# The drain and the exit together fit the 30 s that Kubernetes allows by default.
_DRAIN, _EXIT = 20.0, 8.0
# How long clients get to read their errors. It is part of the exit.
_FAREWELL = 2
_TICK = 0.1
_STOPPING = Ending("The server is stopping. Send the request again.", "ServiceUnavailable", 503)
_DEAD = Ending("The engine has died. The server's log gives the cause.", "InternalServerError", 500)


def _drain_seconds() -> float:
    return number(DRAIN_SECONDS, "seconds") or _DRAIN


class _Exit:
    """Ends the process if its own exit is stuck, as it is behind a step that never returns.

    A program that runs the server and then goes on to other work is left alone.
    """

    def __init__(self) -> None:
        self.serving = False
        self._loop = asyncio.get_running_loop()
        # asyncio.run cancels this once its main task is over.
        self._witness = self._loop.create_task(asyncio.sleep(1e9))

    def expect(self, status: int) -> None:
        timer = threading.Timer(_EXIT, self._force, [status])
        timer.daemon = True
        timer.start()

    def _force(self, status: int) -> None:
        closing = self._witness.done() and not self._loop.is_closed()
        if self.serving or closing or not threading.main_thread().is_alive():
            logger.warning(
                "Work is still running after %d s, so the server exits without it", _EXIT
            )
            for child in multiprocessing.active_children():
                child.kill()
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(status)


async def run(server: Awaitable[None]) -> None:
    """Run the whole server, from the start of its engine."""
    _drain_seconds()  # a mistyped value stops the start before any weight loads
    leaving = _Exit()
    try:
        with exported({SERVER_PID: str(os.getpid())}):
            await server
    except BaseException:  # such as a signal while the model loads
        for process in processes.servers_own():
            process.terminate()
        leaving.expect(1)
        raise


class Stop:
    """Watches one HTTP server and its engine, from a thread, since the event loop may be held."""

    def __init__(self, app: Any) -> None:
        self._engine, self._processes = app.state.engine_client, processes.servers_own()
        self._loop, self._exit = asyncio.get_running_loop(), _Exit()
        self._requests = OpenRequests(self._look)
        self._server: Any = None
        self._asked = self._dead = False
        self._over = threading.Event()
        # Just within CORS, so that a browser may read the errors.
        kinds = [entry.cls for entry in app.user_middleware]
        place = kinds.index(CORSMiddleware) + 1 if CORSMiddleware in kinds else 0
        app.user_middleware.insert(place, Middleware(Tracking, requests=self._requests))

    def attach(self, server: Any) -> None:
        """Take uvicorn's server, just before vLLM sets its signal handlers and starts it."""
        self._server, self._exit.serving = server, True
        if server.config.timeout_graceful_shutdown is None:  # for a client that reads nothing
            server.config.timeout_graceful_shutdown = _drain_seconds() + _FAREWELL
        for kind in (signal.SIGINT, signal.SIGTERM):
            self._loop.call_soon(self._loop.add_signal_handler, kind, self._ask)
        for job in (self._watch_server, self._watch_engine):
            threading.Thread(target=job, name="stop", daemon=True).start()

    async def serve(self, serving: Awaitable[Awaitable[None]]) -> Coroutine[Any, Any, None]:
        """Serve, and close while the engine still runs. vLLM awaits the result after the engine."""
        try:
            await (await serving)
            self._look()
            self._requests.end(_STOPPING)  # after a second Ctrl-C, uvicorn doesn't wait for them
            deadline = time.monotonic() + _FAREWELL
            while len(self._requests) and time.monotonic() < deadline:
                await asyncio.sleep(_TICK)
        finally:
            self._exit.serving = False
            self._over.set()
        return _report(self._failed)

    @property
    def _failed(self) -> bool:
        return self._dead and not self._asked and not envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH

    def _ask(self) -> None:
        self._asked |= not self._failed
        self._server.should_exit = True

    def _look(self) -> None:
        if not self._dead and self._engine.errored:
            self._die()

    def _die(self, cause: Exception | None = None) -> None:
        if self._dead or self._over.is_set():
            return
        self._dead = True
        logger.error("The engine has died%s", f": {cause}" if cause else "")
        if cause and not self._engine.errored:  # so that /health and later requests fail
            (getattr(self._engine, "set_errored", None) or self._engine._set_errored)(cause)
        self._requests.end(_DEAD)
        if not envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH:
            self._server.should_exit = True
            self._server.config.timeout_graceful_shutdown = _FAREWELL

    def _soon(self, function: Any, *args: Any) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(function, *args)

    def _watch_server(self) -> None:
        while not self._server.should_exit and not self._over.wait(_TICK):
            self._soon(self._look)
        if not self._server.should_exit:
            return
        if not self._failed:
            self._over.wait(_drain_seconds())
            self._soon(self._requests.end, _STOPPING)
        self._exit.expect(int(self._failed))

    def _watch_engine(self) -> None:
        executor = getattr(getattr(self._engine, "engine", None), "model_executor", None)
        while not self._over.wait(processes.HEALTH_SECONDS):
            try:
                if executor:
                    executor.check_health()
                for process in self._processes:
                    if (status := process.exitcode) is not None:
                        raise HijackError(f"process {process.pid} ended with status {status}")
            except Exception as error:
                return self._soon(self._die, error)


async def _report(failed: bool) -> None:
    if failed:
        raise HijackError("The server stopped because its engine died. The log above says why.")
