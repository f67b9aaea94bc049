"""Parse a request's JSON, within limits."""

from __future__ import annotations

import json
import math
from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.serving import pieces

MAX_BYTES = 128 << 20
MAX_DEPTH = 100
# Parsing and validating are calls that keep the GIL, even on another thread. These bound them.
MAX_VALUES, MAX_CONTAINERS = 1 << 22, 1 << 18
MAX_PROMPTS = 16384
MAX_STOPS = 1024
MAX_STOP_CHARACTERS = 1 << 16
_MOST_ENTRIES = {
    **dict.fromkeys(("prompt", "input", "messages", "tools", "documents"), MAX_PROMPTS),
    **dict.fromkeys(("text_1", "text_2", "data_1", "data_2", "queries", "items"), MAX_PROMPTS),
    **dict.fromkeys(("stop", "stop_token_ids"), MAX_STOPS),
}
# No vocabulary is larger.
_MOST_OTHER_ENTRIES = 1 << 19
_PIECE = 1 << 20
_MOST_FIELDS = 1024
_OF_TOKENS = ("prompt", "input")


def parse(raw: bytes | str, what: str = "The request") -> Any:
    """Raises UnsupportedError for anything but strict JSON within the limits of size and depth."""
    too_deep = UnsupportedError(f"{what} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if len(raw) > MAX_CONTAINERS:
        _check_size(raw.encode() if isinstance(raw, str) else raw, what)
    try:
        value = json.loads(raw, parse_float=_finite, parse_constant=_finite)
        # Half of a surrogate pair is valid JSON, but no tokenizer or response can hold it.
        pieces.to_json(value)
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


def _check_size(raw: bytes, what: str) -> None:
    """Count values by the punctuation outside strings, which is far quicker than making them."""
    values = containers = quotes = 0
    rest = b""  # a backslash whose character is in the next piece
    for start in range(0, len(raw), _PIECE):
        piece = (rest + raw[start : start + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts, rest = piece.split(b'"'), b"\\" * piece.endswith(b"\\")
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        values += outside.count(b",")
        containers += outside.count(b"[") + outside.count(b"{")
        if values >= MAX_VALUES:
            raise UnsupportedError(f"{what} holds more than {MAX_VALUES} values. Send fewer.")
        if containers > MAX_CONTAINERS:
            raise UnsupportedError(
                f"{what} holds more than {MAX_CONTAINERS} arrays and objects. Send fewer."
            )


def check_counts(request: dict[str, Any]) -> None:
    """Each prompt becomes a request of its own, and each stop is looked for at every token."""
    if len(request) > _MOST_FIELDS:
        raise UnsupportedError(f"The request has more than {_MOST_FIELDS} fields. Send fewer.")
    for name, items in request.items():
        if name in _OF_TOKENS and isinstance(items, list) and _is_one_prompt(name, items):
            continue
        most = _MOST_ENTRIES.get(name, _MOST_OTHER_ENTRIES)
        if isinstance(items, (list, dict)) and len(items) > most:
            raise UnsupportedError(f"{name} has more than {most} entries. Send fewer at a time.")
    stops = request.get("stop")
    stops = stops if isinstance(stops, list) else [stops]
    if sum(len(stop) for stop in stops if isinstance(stop, str)) > MAX_STOP_CHARACTERS:
        raise UnsupportedError(f"stop has more than {MAX_STOP_CHARACTERS} characters. Shorten it.")


def _is_one_prompt(name: str, items: list[Any]) -> bool:
    """Whether these are token ids. For a stray entry, pydantic would report each of the others."""
    kinds = set(map(type, items))
    inner = {kind for item in items for kind in map(type, item)} if kinds == {list} else {int}
    if sum(map(len, items) if kinds == {list} else [len(items)]) <= MAX_PROMPTS:
        return False
    if len(kinds) > 1 or inner != {int}:
        raise UnsupportedError(f"{name} mixes kinds of entry. Send only text, or only token ids.")
    return kinds == {int}


def longest_text(max_model_len: int) -> int:
    return max(32 * max_model_len, 1 << 20)


def check_text(text: str, max_model_len: int) -> None:
    """Tokenizing takes a second a megabyte, so refuse first what no context could hold."""
    if len(text) > (most := longest_text(max_model_len)):
        raise UnsupportedError(f"The prompt has more than {most} characters. Shorten it.")


def check_tokens(count: int, max_model_len: int) -> None:
    """Detokenizing keeps the GIL."""
    if count > (most := max(max_model_len, _MOST_OTHER_ENTRIES)):
        raise UnsupportedError(f"The prompt has more than {most} token ids. Shorten it.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
