"""`verify --against-stock`: run vLLM without vllm_hijack and with it, and compare the two."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Iterator
from typing import Any

from vllm_hijack.compat import dependencies, release
from vllm_hijack.core import child
from vllm_hijack.core.errors import HijackError
from vllm_hijack.core.settings import PROFILE
from vllm_hijack.verify.verdict import Request, check

#: Our fastest run may be this share of stock's median. Runs of one engine vary by a few percent.
SLOWEST = 0.95
#: In 16 bits, two tokens whose logits are this close are tied: the order of a sum may swap them.
TIE = 0.1
# Each side runs both first and last of a pair, so that a warming device favours neither.
_ORDER = ("off", "on", "on", "off")
_PACKAGES = ("vllm-hijack", "vllm", "torch", "transformers", "xformers", "triton", "flashinfer")
Side = dict[str, Any]


def compare(
    request: Request, flags: list[str], environment: dict[str, str], verbose: bool
) -> dict[str, Any]:
    from tqdm import tqdm  # which comes with vLLM

    if environment[PROFILE] == "off":
        raise HijackError(
            "The profile is off, so both sides would be stock. Name one in --profile."
        )
    off = {**environment, PROFILE: "off"}
    job = {"engine": request.engine, "flags": flags, "new_tokens": request.new_tokens}
    job["prompt_tokens"] = request.prompt_tokens or 300
    sides: dict[str, Side] = {}
    for name in tqdm(_ORDER, "Running vLLM without and with vllm_hijack", unit="engine"):
        run = child.call(
            f"{__package__}.side", job, off if name == "off" else environment, not verbose
        )
        if "failure" in run and name == "off":
            raise HijackError(
                f"There is nothing to compare with: stock vLLM fails with {run['failure'][:400]}\n"
                "Leave out --against-stock to compare the model with transformers."
            )
        if "failure" in run:
            sides[name] = run
            break
        sides[name] = merged(sides[name], run) if name in sides else run

    def judge(differences: list[dict[str, Any]]) -> list[float]:
        question = {"engine": request.engine, "differences": differences}
        return child.call(f"{__package__}.referee", question, off, not verbose)["leads"]

    return report_of(sides["on"], sides["off"], request.tolerance, judge)


def merged(first: Side, second: Side) -> Side:
    """Two runs of one side. Kernels that add atomically may give each of them another answer."""
    rates = {case: own + second["rates"][case] for case, own in first["rates"].items()}
    pairs = zip(first["answers"], second["answers"])
    return {**first, "rates": rates, "answers": [{**a, "varies": a != b} for a, b in pairs]}


def report_of(on: Side, off: Side, tolerance: float, judge: Any) -> dict[str, Any]:
    """`judge` says by how much transformers prefers our token to stock's, at each difference."""
    differences = [] if "failure" in on else list(_differences(on, off))
    if "failure" in on:
        checks = [check("start", False, f"stock runs, and with vllm_hijack: {on['failure'][:400]}")]
    else:
        tie = tolerance if off["dtype"] == "float32" else TIE
        steady = sum(not answer.get("varies") for answer in off["answers"])
        checks = [_tokens(steady, differences, tie, judge)]
        if varying := len(off["answers"]) - steady:
            checks[0]["detail"] += f"; {varying} more differ between stock's own two runs"
        checks += [_speed(case, on["rates"][case], own) for case, own in off["rates"].items()]
    return {
        "model": off["engine"]["model"],
        "dtype": off["dtype"],
        **{key: on[key] for key in ("profile", "engine", "devices", "patches")},
        "release": release.identify().release,
        "versions": {name: dependencies.version(name) for name in _PACKAGES},
        "python": platform.python_version(),
        "tokens_per_second": {"on": on.get("rates"), "off": off["rates"]},
        "differences": differences,
        "trace": on.get("trace"),
        "checks": checks,
        "ok": all(own["passed"] for own in checks),
    }


def _differences(on: Side, off: Side) -> Iterator[dict[str, Any]]:
    """Where each answer first differs. A token of None says that the answer ended there."""
    for ours, theirs in zip(on["answers"], off["answers"]):
        pairs = enumerate(zip([*ours["tokens"], None], [*theirs["tokens"], None]))
        if theirs.get("varies"):
            continue
        if ours["prompt"] != theirs["prompt"]:
            yield {"how": ours["how"], "prompt_on": ours["prompt"], "prompt_off": theirs["prompt"]}
        elif found := next(((at, a, b) for at, (a, b) in pairs if a != b), None):
            at, own, stock = found
            after = {"after": ours["prompt"] + ours["tokens"][:at], "on": own, "off": stock}
            yield {"how": ours["how"], "token": at, **after, "base": ours["base"]}


def _tokens(
    total: int, differences: list[dict[str, Any]], tie: float, judge: Any
) -> dict[str, Any]:
    if not differences:
        return check("tokens", total > 0, f"all {total} answers are the same")
    said = f"{len(differences)} of {total} answers differ"
    if not all(own.get("base") and None not in (own["on"], own["off"]) for own in differences):
        return check("tokens", False, f"{said}, in a way that transformers can't judge")
    try:
        for own, lead in zip(differences, judge(differences)):
            own["lead_in_transformers"] = lead
    except HijackError as error:
        return check("tokens", False, f"{said}. {error}")
    leads = [own["lead_in_transformers"] for own in differences]
    ours, stocks = sum(lead > tie for lead in leads), sum(not lead >= -tie for lead in leads)
    tied = len(leads) - ours - stocks
    verdict = f"transformers sides with vllm_hijack in {ours} and with stock in {stocks}"
    return check("tokens", not stocks, f"{said}: {verdict}, and {tied} are ties")


def _speed(case: str, on: list[float], off: list[float]) -> dict[str, Any]:
    ours, theirs = statistics.median(on), statistics.median(off)
    detail = f"{ours:,.0f} tokens a second against stock's {theirs:,.0f} ({ours / theirs:.2f})"
    return check(case, max(on) >= SLOWEST * theirs, detail)
