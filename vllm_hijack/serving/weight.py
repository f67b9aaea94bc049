"""What a request will cost the server's front end."""

from __future__ import annotations

from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.isolation.turns import LIGHT_SEQUENCES

#: A larger body takes over some hundredths of a second to parse and tokenize.
LIGHT_BYTES = 1 << 16
MAX_LOGPROBS = 1 << 20
# The engine copies each prompt's stop strings as it arrives, and takes no step meanwhile.
_STOPS_AT_ONCE = 1 << 16


def is_heavy(body: dict[str, Any], generating: Any, multimodal: bool) -> bool:
    """Whether a small body asks for much work. `generating` is vLLM's object for it, or None."""
    # A template is a program, and even a small image may unpack to a vast one.
    if body.get("chat_template") or body.get("chat_template_kwargs") or multimodal:
        return True
    if generating is None:
        return max(map(_count, body.values()), default=0) > LIGHT_SEQUENCES
    return bool(
        _count(body.get("prompt")) * (generating.n or 1) > LIGHT_SEQUENCES
        or generating.echo
        or generating.prompt_logprobs is not None
        or (_alternatives(generating) is not None and not generating.stream)
    )


def prompts_at_once(generating: Any, max_num_seqs: int) -> int:
    """Twice a batch, so that the engine has more at hand when some end."""
    samples, stops = getattr(generating, "n", 1) or 1, getattr(generating, "stop", None)
    copies = _STOPS_AT_ONCE // (len(stops) if stops and isinstance(stops, list) else 1)
    return max(min(2 * max_num_seqs // max(samples, 1), copies), 2)


def check_reply(request: Any, prompts: list[int]) -> None:
    """Refuse a reply that is too large to write in one piece. `prompts` are their lengths."""
    per_token, per_prompt_token = _alternatives(request), request.prompt_logprobs
    if per_prompt_token is None and request.echo and hasattr(request, "prompt"):
        per_prompt_token = per_token
    # A stream is written a step at a time, and a reply without `max_tokens` is usually short.
    read = max(prompts) if request.stream else sum(prompts)
    written = 0 if request.stream else (request.max_tokens or 0) * len(prompts)
    parts = ((read, per_prompt_token), (written, per_token))
    count = (request.n or 1) * sum(n * (more + 1) for n, more in parts if more is not None)
    if count > MAX_LOGPROBS:
        raise UnsupportedError(
            f"The reply could hold {count} log-probabilities, and the most is {MAX_LOGPROBS}. "
            "Lower logprobs, max_tokens or n, send fewer prompts, or stream it."
        )


def _count(prompts: Any) -> int:
    several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    return len(prompts) if several else 1


def _alternatives(request: Any) -> int | None:
    if hasattr(request, "top_logprobs"):
        return (request.top_logprobs or 0) if request.logprobs else None
    return request.logprobs
