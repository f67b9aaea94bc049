"""Fetch what a chat names by URL: from allowed places only, and within a size and a time."""

from __future__ import annotations

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from vllm_hijack.core import settings
from vllm_hijack.core.errors import UnsupportedError, shorten

MOST_MIB, MOST_REDIRECTS = 256, 10
_REDIRECTS = (301, 302, 303, 307, 308)


class Rules(NamedTuple):
    folder: str = ""
    #: With none, any host will do.
    domains: frozenset[str] = frozenset()

    @classmethod
    def of(cls, arguments: Any) -> Rules:
        given = getattr(arguments, "allowed_media_domains", None) or ()
        words = " ".join([given] if isinstance(given, str) else given).replace(",", " ").split()
        for word in words:
            if re.search(r"[/*@]|^[^:]*:[^:]*$", word):
                raise UnsupportedError(
                    f"allowed_media_domains has {shorten(word)}. Give each host's name alone, as "
                    "in images.example.com, with no scheme, port, path or wildcard."
                )
        if given and not words:
            raise UnsupportedError(
                "allowed_media_domains names no host. Name one, or leave it out."
            )
        folder = str(getattr(arguments, "allowed_local_media_path", None) or "")
        return cls(folder, frozenset(map(_as_compared, words)))


#: Those of the engine whose chat is being read.
RULES: ContextVar[Rules | None] = ContextVar("rules", default=None)


def _as_compared(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


def _most_bytes() -> int:
    return int((settings.number(settings.MEDIA_MIB, "MiB") or MOST_MIB) * 2**20)


def _too_large(url: str) -> UnsupportedError:
    return UnsupportedError(
        f"{shorten(url, 200)} is larger than {_most_bytes() / 2**20:g} MiB, which is the limit "
        f"({settings.MEDIA_MIB}). Send a smaller file."
    )


def read_file(url: str, rules: Rules) -> bytes:
    if not rules.folder:
        raise UnsupportedError(
            "This engine reads no local files. Send a data URL, or start the engine with "
            "--allowed-local-media-path."
        )
    try:
        path = Path(unquote(url.removeprefix("file://"))).resolve()
        inside = path.is_relative_to(Path(rules.folder).expanduser().resolve())
        # The same words either way, so that a request can't learn which other files exist.
        if not (inside and path.is_file()):
            raise FileNotFoundError
        with path.open("rb") as file:
            raw = file.read(min(path.stat().st_size, _most_bytes()) + 1)
    except (OSError, RuntimeError, ValueError):
        raise UnsupportedError(
            f"{shorten(url, 200)} is no readable file within --allowed-local-media-path. Give "
            "the whole path of one, as in file:///data/cat.png."
        ) from None
    if len(raw) > _most_bytes():
        raise _too_large(url)
    return raw


async def download(url: str, rules: Rules, seconds: float | None, proxies: bool = False) -> bytes:
    """`seconds` is for all of it: vLLM's limit lets a server go on that sends a byte at a time."""
    import aiohttp

    from vllm.connections import global_http_connection

    # Its own session, since a shared one has a limit on connections that slow hosts would use up.
    options = {"headers": global_http_connection._headers(), "trust_env": proxies}
    try:
        async with aiohttp.ClientSession(**options) as session:
            return await asyncio.wait_for(_follow(session, url, rules), seconds)
    except asyncio.TimeoutError:
        raise UnsupportedError(
            f"{shorten(url, 200)} did not arrive within {seconds} s. Send it as a data URL, or "
            "raise VLLM_IMAGE_FETCH_TIMEOUT (or that for audio or video)."
        ) from None
    except UnsupportedError:
        raise
    except (aiohttp.ClientError, OSError, ValueError) as error:
        status = isinstance(error, aiohttp.ClientResponseError) and f"status {error.status}"
        raise UnsupportedError(
            f"{shorten(url, 200)} can't be fetched ({status or type(error).__name__}). Check the "
            "URL, or send a data URL."
        ) from error


def download_now(url: str, rules: Rules, seconds: float | None) -> bytes:
    """For `LLM.chat`, where vLLM honours proxy variables. Its thread may have a loop already."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(asyncio.run, download(url, rules, seconds, proxies=True)).result()


async def _follow(session: Any, url: str, rules: Rules) -> bytes:
    from yarl import URL

    place, most = URL(url), _most_bytes()  # the client's own parser, so that both see one host
    follows = settings.one_of(settings.MEDIA_REDIRECTS, "1", "0") == "1"
    for _ in range(MOST_REDIRECTS + 1 if follows else 1):
        _check(place, rules)
        async with session.get(place, allow_redirects=False) as reply:
            if reply.status in _REDIRECTS and "Location" in reply.headers:
                place = place.join(URL(reply.headers["Location"]))
                continue
            reply.raise_for_status()
            raw = bytearray()
            while max(reply.content_length or 0, len(raw)) <= most:
                if not (piece := await reply.content.readany()):
                    return bytes(raw)
                raw += piece
            raise _too_large(url)
    how = f"more than {MOST_REDIRECTS} times" if follows else f"and {settings.MEDIA_REDIRECTS} is 0"
    raise UnsupportedError(f"{shorten(url, 200)} redirects {how}. Give the final URL.")


def _check(place: Any, rules: Rules) -> None:
    if place.scheme not in ("http", "https") or not place.host:
        raise UnsupportedError(
            f"{shorten(str(place), 200)} can't be fetched. Give an http, https or data URL."
        )
    if rules.domains and rules.domains.isdisjoint(map(_as_compared, (place.host, place.raw_host))):
        raise UnsupportedError(
            f"The host {shorten(place.host)} is not among --allowed-media-domains "
            f"({', '.join(sorted(rules.domains))}). Use one of those, or send a data URL."
        )
