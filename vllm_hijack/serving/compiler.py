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

from vllm_hijack.compat.requests import guide_arguments
from vllm_hijack.runtime.processes import end_with_parent
from vllm_hijack.serving import drift

from vllm.model_executor import guided_decoding


def _build(arguments: tuple[Any, ...], tokenizer: Any) -> Any:
    stock = inspect.unwrap(guided_decoding.get_guided_decoding_logits_processor)
    return asyncio.run(stock(*arguments, tokenizer))


def serve(pipe: Connection) -> None:
    tokenizer, warm = None, set[str]()
    while True:
        guide, new = cloudpickle.loads(pipe.recv_bytes())
        if new is not None:
            tokenizer, warm = new, set()
        try:
            drift.prepare(guide.backend, guide.grammar)
            if guide.backend not in warm:  # the first guide also compiles the backend's kernels
                trivial = f"{os.getpid()}"  # one that the cache on disk is unlikely to hold
                _build(guide_arguments(guide.backend, trivial), tokenizer)
                warm.add(guide.backend)
            pipe.send(b"")
            pipe.send(cloudpickle.dumps(_build(guide.arguments, tokenizer)))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {str(error)[:300]}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    end_with_parent()
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])))
