"""Compile guides in a process of their own, which can be stopped when one takes too long.

In the server's process a compile can't be stopped, and starves every other request of the GIL.
"""

from __future__ import annotations

import asyncio
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from multiprocessing import Pipe
from typing import Any, NamedTuple

import cloudpickle

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.settings import GUIDE_SECONDS, number
from vllm_hijack.serving import body, drift

_GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
# Starting the process, importing the backend and indexing a tokenizer don't count as compiling.
_START_SECONDS = 600


class Guide(NamedTuple):
    #: The request's field that asked for it.
    field: str
    backend: str
    grammar: bool
    #: What vLLM's builder takes before the tokenizer.
    arguments: tuple[Any, ...]


class Compiled:
    """A logits processor, pickled. Only the engine loads it, and with it the backend."""

    def __init__(self, backend: str, grammar: bool, pickled: bytes) -> None:
        self.backend, self.grammar, self.pickled = backend, grammar, pickled

    @cached_property
    def _processor(self) -> Any:
        drift.prepare(self.backend, self.grammar)
        return cloudpickle.loads(self.pickled)

    def __call__(self, output: Sequence[int], logits: Any) -> Any:
        return self._processor(output, logits)


def guide_of(request: Any) -> str | None:
    """The one field by which the request asks for guided decoding, if any."""
    asked = [name for name in _GUIDES if getattr(request, name)]
    if hasattr(getattr(request, "tool_choice", None), "function"):
        asked.append("tool_choice")
    wanted = request.response_format
    if wanted and wanted.type == "json_schema":
        if getattr(wanted.json_schema, "json_schema", None) is None:
            raise UnsupportedError("response_format needs json_schema.schema. Add the schema.")
        asked.append("response_format")
    elif wanted and wanted.type == "json_object" and not {"guided_json", "tool_choice"} & {*asked}:
        asked.append("response_format")
    if len(asked) > 1:
        raise UnsupportedError(f"{' and '.join(asked)} can't both be followed. Send one of them.")
    if isinstance(request.guided_json, str) and request.guided_json:
        body.parse(request.guided_json, "guided_json")
    return asked[0] if asked else None


async def from_request(backend: str, request: Any, tokenizer: Any) -> Compiled | None:
    """vLLM 0.6.2 builds a guide from the whole request."""
    if (field := guide_of(request)) is None:
        return None
    # Messages hold pydantic's lazy iterators, which can't be pickled, and no guide needs them.
    request = request.model_copy(update={"messages": [], "prompt": ""})
    guide = Guide(field, backend, bool(request.guided_grammar), (backend, request))
    return await COMPILER.compile(guide, tokenizer)


async def from_params(params: Any, tokenizer: Any) -> Compiled | None:
    """Later releases build it from `GuidedDecodingParams`, which may ask for nothing."""
    asked = [name for name in _GUIDES if getattr(params, name.removeprefix("guided_"))]
    if not (asked or params.json_object):
        return None
    field = asked[0] if asked else "response_format"
    guide = Guide(field, params.backend, bool(params.grammar), (params,))
    return await COMPILER.compile(guide, tokenizer)


async def settle(request: Any, engine: Any) -> None:
    """Leave the request one guide, in a field that vLLM reads. Raises if it can't be followed."""
    if (field := guide_of(request)) is None:
        return
    if request.use_beam_search:
        raise UnsupportedError(f"Beam search can't follow {field}. Go without one of them.")
    if field != "response_format":
        request.response_format = None
    elif request.response_format.type == "json_schema":
        request.guided_json = request.response_format.json_schema.json_schema
    # For a schema vLLM would take the enforcer, which fails on `additionalProperties: false`.
    default = (await engine.get_decoding_config()).guided_decoding_backend
    request.guided_decoding_backend = request.guided_decoding_backend or default
    if request.stream:  # otherwise an error still comes in time
        params = request.to_sampling_params(request.min_tokens or 1).guided_decoding
        await from_params(params, await engine.get_tokenizer(None))


class Compiler:
    """One child process, started at the first guide and again after it was stopped."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "guide-compiler")
        self._child: subprocess.Popen[bytes] | None = None
        self._tokenizer: Any = None

    async def compile(self, guide: Guide, tokenizer: Any) -> Compiled:
        return await asyncio.wrap_future(self._thread.submit(self._compile, guide, tokenizer))

    def _compile(self, guide: Guide, tokenizer: Any) -> Compiled:
        seconds = number(GUIDE_SECONDS, "seconds") or 120
        if self._child is None or self._child.poll() is not None:
            self._start()
        new = None if tokenizer is self._tokenizer else tokenizer
        self._pipe.send_bytes(cloudpickle.dumps((guide, new)))
        self._tokenizer = tokenizer
        self._receive(guide.field, _START_SECONDS)
        return Compiled(guide.backend, guide.grammar, self._receive(guide.field, seconds))

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", f"{__package__}.compiler", str(theirs.fileno())]
            self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._tokenizer = None

    def _receive(self, field: str, seconds: float) -> bytes:
        assert self._child is not None
        try:
            if self._pipe.poll(seconds):
                answer = self._pipe.recv()
                if isinstance(answer, bytes):
                    return answer
                raise UnsupportedError(f"{field} can't be compiled: {answer}")
            cause = f"took over {seconds:g} s to compile ({GUIDE_SECONDS})"
        except (EOFError, OSError):
            cause = "ended the process that compiled it"
        self._child.kill()
        self._child.wait()
        raise UnsupportedError(f"{field} {cause}. Simplify it.")


COMPILER = Compiler()
