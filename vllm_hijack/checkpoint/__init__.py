"""What a checkpoint says: its config, rope settings, tokenizer, tensors and own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Optional

#: vLLM is the one reading. The program's own use of transformers stays as it was.
FOR_VLLM: ContextVar[bool] = ContextVar("for_vllm", default=False)
#: The engine's `download_dir`, while its ModelConfig is made. That class has no such argument.
DOWNLOAD_DIR: ContextVar[Optional[str]] = ContextVar("download_dir", default=None)
#: The `EngineArgs`, for as long and for the same reason.
ARGUMENTS: ContextVar[Any] = ContextVar("arguments", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
