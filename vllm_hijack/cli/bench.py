"""Measure a model's prefill and decode rates, time to first token and peak memory."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from vllm_hijack.cli import child, options
from vllm_hijack.cli.output import print_json, print_table
from vllm_hijack.cli.run import checked_environment
from vllm_hijack.core.errors import shorten
from vllm_hijack.core.profile import DTYPES

_MOST = 1 << 20


def _count(text: str, least: int = 1) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) < 10 and least <= int(digits) <= _MOST):
        raise argparse.ArgumentTypeError(f"{shorten(text)} is no number from {least} to {_MOST}")
    return int(digits)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hub id or a folder")
    add("--sequences", type=_counts, default=[1, 16], help="batch sizes (default: 1,16)")
    add("--prompt-tokens", type=_count, default=128, help="of each sequence (default: 128)")
    add("--new-tokens", type=partial(_count, least=2), default=64, help="(default: 64)")
    add("--rounds", type=_count, default=3, help="runs that each median is over (default: 3)")
    add("--dtype", choices=("auto", *DTYPES), default="auto")
    add("--max-model-len", type=_count, help="(default: the model's)")
    add("--tensor-parallel-size", type=_count, default=1)
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own code")
    options.add_settings(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names}

    engine = given("model", "dtype", "max_model_len", "tensor_parallel_size", "trust_remote_code")
    folder = Path(arguments.model)
    engine["skip_tokenizer_init"] = folder.is_dir() and not any(folder.glob("tokenizer*"))
    job = {"engine": engine, **given("sequences", "prompt_tokens", "new_tokens", "rounds")}
    report = child.call("vllm_hijack.runtime.bench", job, checked_environment(arguments))
    print_json(report) if arguments.json else _print(report)
    return 0


def _print(report: dict[str, Any]) -> None:
    print(
        "{model} in {dtype}, on the profile {profile} with {threads} threads.\n{prompt_tokens} "
        "prompt tokens and {new_tokens} new ones; medians of {rounds} runs.\n".format(**report)
    )
    rows = [
        (
            str(case["sequences"]),
            f"{case['prefill_tokens_per_second']:.1f}",
            f"{case['decode_tokens_per_second']:.1f}",
            f"{case['seconds_to_first_token'] * 1e3:.0f}",
        )
        for case in report["cases"]
    ]
    print_table([("sequences", "prefill, tokens/s", "decode, tokens/s", "first token, ms"), *rows])
    print(f"\nPeak memory: {report['peak_memory'] >> 20} MiB")
    if report["peak_device_memory"]:
        print(f"Peak on the device: {report['peak_device_memory'] >> 20} MiB")
