"""Check a completion, a batch and a stream over HTTP, on 127.0.0.1."""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from vllm_hijack.core.errors import HijackError

_HOST = "127.0.0.1"
_REPLY_SECONDS = 600


def checks(
    folder: Path, run: dict[str, Any], environment: dict[str, str], tolerance: float
) -> Iterator[tuple[str, bool, str]]:
    """Each check's name, whether it passed, and why. `run` is what the engine gave offline."""
    prompts, tokens = run["prompts"], run["tokens"]
    with _serving(folder, run["engine"], environment) as port:
        for name, rows, stream in (
            ("completion", [0], False),
            ("batch", range(len(prompts)), False),
            ("stream", [0], True),
        ):
            asked = [prompts[row] for row in rows]
            body = {"prompt": asked, "max_tokens": len(tokens[0]), "stream": stream}
            try:
                replies = _complete(port, body)
            except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
                yield name, False, f"{type(error).__name__}: {error}"
                continue
            same = sum(
                _agrees(replies.get(i, []), tokens[row], tolerance) for i, row in enumerate(rows)
            )
            yield name, same == len(rows), f"{same} of {len(rows)} replies have the offline tokens"


def _agrees(
    steps: list[tuple[str, dict[str, float]]], expected: list[int], tolerance: float
) -> bool:
    for (token, likeliest), wanted in zip(steps, map("token_id:{}".format, expected)):
        if token != wanted:  # a near tie may go either way, and what follows then differs
            return likeliest[token] - likeliest.get(wanted, -1e9) <= tolerance
    return len(steps) == len(expected)


def _complete(port: int, fields: dict[str, Any]) -> dict[int, list[tuple[str, dict[str, float]]]]:
    """By prompt: each token, with the log-probabilities of the likeliest there."""
    body = {"model": "verify", "temperature": 0, "ignore_eos": True, "logprobs": 5, **fields}
    with closing(http.client.HTTPConnection(_HOST, port, timeout=_REPLY_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    events = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    if reply.status != 200 or (fields["stream"] and events[-1:] != ["[DONE]"]):
        raise ValueError(f"status {reply.status}, and the body ends {text[-300:]!r}")
    steps: dict[int, list[Any]] = {}
    for part in events[:-1] if fields["stream"] else [text]:
        for choice in json.loads(part)["choices"]:
            own = choice["logprobs"]
            steps.setdefault(choice["index"], []).extend(zip(own["tokens"], own["top_logprobs"]))
    return steps


@contextmanager
def _serving(folder: Path, engine: dict[str, Any], environment: dict[str, str]) -> Iterator[int]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    settings = {**engine, "host": _HOST, "port": port, "served_model_name": "verify"}
    settings["return_tokens_as_token_ids"] = True
    if settings.pop("skip_tokenizer_init"):
        settings["tokenizer"] = _numbers_for_words(folder, engine["model"])
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    for name, value in settings.items():
        if value is not None and value is not False:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    own = {name: value for name, value in environment.items() if name != "VLLM_API_KEY"}
    log = folder / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(
            command,
            env={"VLLM_NO_USAGE_STATS": "1", **own},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        while not _is_up(port):  # with no limit, since a device may compile for an hour
            if server.poll() is not None:
                raise HijackError(
                    f"The server did not start:\n{log.read_text(errors='replace')[-2000:]}"
                )
            time.sleep(0.25)
        yield port
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the group that was started above
        server.wait()


def _is_up(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _numbers_for_words(folder: Path, model: str) -> str:
    """A tokenizer whose words are the ids. vLLM's server can't do without one."""
    config = json.loads(Path(model, "config.json").read_bytes())
    size = (config.get("text_config") or config)["vocab_size"]
    words = {"type": "WordLevel", "vocab": {str(n): n for n in range(size)}, "unk_token": "0"}
    files = {
        "tokenizer.json": {"version": "1.0", "added_tokens": [], "model": words},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
