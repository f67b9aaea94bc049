"""The child process of `guided.Compiler`. Each job gets two answers: ready, then the result."""

from __future__ import annotations

import asyncio
import inspect
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from vllm_hijack.runtime.processes import end_with_parent
from vllm_hijack.runtime.serving import drift

from vllm.entrypoints.openai.protocol import CompletionRequest
from vllm.model_executor import guided_decoding


def _build(backend: str, request: Any, tokenizer: Any) -> Any:
    stock = inspect.unwrap(guided_decoding.get_guided_decoding_logits_processor)
    return asyncio.run(stock(backend, request, tokenizer))


def serve(pipe: Connection) -> None:
    tokenizer, warm = None, set[str]()
    while True:
        backend, request, new = cloudpickle.loads(pipe.recv_bytes())
        if new is not None:
            tokenizer, warm = new, set()
        try:
            drift.prepare(backend, bool(request.guided_grammar))
            if backend not in warm:  # the first guide also compiles the backend's own kernels
                trivial = f"{os.getpid()}"  # one that the cache on disk is unlikely to hold
                _build(
                    backend, CompletionRequest(model="", prompt="", guided_regex=trivial), tokenizer
                )
                warm.add(backend)
            pipe.send(b"")
            pipe.send(cloudpickle.dumps(_build(backend, request, tokenizer)))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {str(error)[:300]}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    end_with_parent()
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])))
