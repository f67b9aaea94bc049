"""Render a client's own chat template in another process. It is a program, and need not end."""

from __future__ import annotations

import inspect
import resource
from contextvars import ContextVar
from typing import Any

import psutil

from vllm_hijack.serving.helper import KEPT, START_SECONDS, Helper

#: Whether this request brought its own template.
BROUGHT: ContextVar[bool] = ContextVar("brought", default=False)
_FIELD = "chat_template"
_SECONDS, _CHARACTERS, _BYTES = 10, 1 << 26, 2 << 30
_RENDERER = Helper("render")


def render(tokenizer: Any, *args: Any, **kwargs: Any) -> str:
    def run() -> str:
        _RENDERER.keep(_FIELD, "tokenizer", tokenizer)
        _RENDERER.call(_FIELD, _warm_up, seconds=START_SECONDS)
        return _RENDERER.call(_FIELD, _render, args, kwargs, seconds=_SECONDS)

    return _RENDERER.thread.submit(run).result()


def _warm_up() -> None:
    from vllm.entrypoints.chat_utils import apply_hf_chat_template

    if "apply" not in KEPT:
        KEPT["apply"] = inspect.unwrap(apply_hf_chat_template)
        most = psutil.Process().memory_info().vms + _BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _render(args: Any, kwargs: Any) -> str:
    if len(text := KEPT["apply"](KEPT["tokenizer"], *args, **kwargs)) > _CHARACTERS:
        raise ValueError(f"it wrote more than {_CHARACTERS} characters")
    return text
