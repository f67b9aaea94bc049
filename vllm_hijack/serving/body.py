"""Parse a request's JSON, within limits."""

from __future__ import annotations

import json
import math
from typing import Any

from vllm_hijack.core.errors import UnsupportedError

MAX_BYTES = 128 << 20
MAX_DEPTH = 100
MAX_PROMPTS = 16384
MAX_STOPS = 1024


def parse(raw: bytes | str, what: str = "The request") -> Any:
    """Raises UnsupportedError for anything but strict JSON that nests at most `MAX_DEPTH` deep."""
    too_deep = UnsupportedError(f"{what} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        value = json.loads(raw, parse_float=_finite, parse_constant=_finite)
        # Half of a surrogate pair is valid JSON, but no tokenizer or response can hold it.
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UnsupportedError(f"{what} is not valid JSON in UTF-8: {str(error)[:200]}") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return value
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def check_counts(request: dict[str, Any]) -> None:
    """Each prompt becomes a request of its own, and each stop is looked for at every token."""
    for name, most in (("prompt", MAX_PROMPTS), ("input", MAX_PROMPTS), ("stop", MAX_STOPS)):
        items = request.get(name)
        # A list of token ids is one prompt.
        if isinstance(items, list) and len(items) > most and not isinstance(items[0], int):
            raise UnsupportedError(f"{name} has more than {most} entries. Send fewer at a time.")


def check_text(text: str, max_model_len: int) -> None:
    """Tokenizing holds up the whole server, so refuse first what no context could hold."""
    most = max(32 * max_model_len, 1 << 20)
    if len(text) > most:
        raise UnsupportedError(f"The prompt has more than {most} characters. Shorten it.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
