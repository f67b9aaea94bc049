"""The errors that vllm_hijack raises. Each message names the cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class HijackError(RuntimeError):
    """Base of vllm_hijack's errors.

    It is no ImportError, so that `try: import vllm` can't take it for a missing package.
    """


class ProfileError(HijackError):
    """A profile can't be found or read."""


class PatchError(HijackError):
    """A pack or a patch can't be loaded, planned, applied or undone."""


class UnsupportedError(HijackError, ValueError):
    """A release, device, model or setting is refused. vLLM raises ValueError for its own."""


class Failed(str):
    """The `stop_reason` of a sequence that failed alone."""


def shorten(text: object, limit: int = 60) -> str:
    """Quote what a user typed, at a length that fits in a message."""
    quoted = repr(text)
    return quoted if len(quoted) <= limit else f"{quoted[:limit]}..."


def some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to `word`, or with the choices if none is near."""
    import difflib
    from unicodedata import normalize

    options = sorted(choices)
    word = normalize("NFKC", word[:100]).lower()
    nearest = [option for option in options if option.endswith(f".{word}")]
    # A long list helps nobody, so there the nearest is given however far it is.
    nearest += difflib.get_close_matches(word, options, 1, 0.6 if len(options) <= 32 else 0)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."
