"""The patch record: all that the plan, the catalogue and the patcher know about one patch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable, Literal, TypeVar, get_args

from packaging.version import InvalidVersion, Version

from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import PatchError, suggest

How = Literal["wrap", "decorate", "replace"]
T = TypeVar("T")


@dataclass(frozen=True)
class Patch:
    """Made by `patch`, which describes the fields."""

    id: str
    targets: tuple[str, ...]
    function: Callable[..., Any]
    reason: str
    how: How
    expect: tuple[str, ...]
    releases: tuple[str, ...]
    needs: tuple[Capability, ...]
    required: bool
    early: bool
    fixed_in: str | None
    supersedes: tuple[str, ...]
    clears: tuple[str, ...]

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]

    @property
    def summary(self) -> str:
        """The first paragraph of the reason, on one line."""
        return " ".join(self.reason.split("\n\n")[0].split())


def patch(
    id: str,
    target: str | Iterable[str],
    *,
    how: How = "wrap",
    expect: str | Iterable[str] = "",
    releases: str | Iterable[str] = (),
    needs: Capability | Iterable[Capability] = (),
    required: bool = False,
    early: bool = False,
    fixed_in: str | None = None,
    supersedes: str | Iterable[str] = (),
    clears: str | Iterable[str] = (),
) -> Callable[[Callable[..., Any]], Patch]:
    """Declare a patch. The decorated function's docstring is its reason.

    Declaring changes nothing: a patch takes effect when a pack holds it and the plan selects it.

    Args:
        id: A stable `group.name`.
        target: The dotted name of what is patched, where it is defined. With several, the plan
            selects the patch for all of them or for none.
        how: `wrap` takes a wrapt wrapper, `(wrapped, instance, args, kwargs)`. `decorate` and
            `replace` take a function from the original to what stands in its place, with no
            proxy between. Only one patch may `replace` a target.
        expect: The signature of the target, or for `replace` its fingerprint. Any one of
            several may match. A closing `...)` in a signature accepts further parameters.
        releases: The vLLM releases that the patch is for. The default is every supported one.
        needs: Capabilities that the profile must have.
        required: A target that is not as expected stops the start. Otherwise the patch steps aside.
        early: The patch must be in place before anything uses the target's module.
        fixed_in: The vLLM release from which the patch is needless.
        supersedes: Ids of patches that give way when this one is selected.
        clears: Dotted names of caches that hold results of the target.
    """

    def declare(function: Callable[..., Any]) -> Patch:
        record = Patch(
            id=id,
            targets=_several(target),
            function=function,
            reason=inspect.getdoc(function) or "",
            how=how,
            expect=_several(expect),
            releases=_several(releases),
            needs=_several(needs),
            required=required,
            early=early,
            fixed_in=fixed_in,
            supersedes=_several(supersedes),
            clears=_several(clears),
        )
        problem = _problem(record)
        if problem:
            raise PatchError(f"Patch {id!r}: {problem}")
        return record

    return declare


def _several(value: T | Iterable[T]) -> tuple[T, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(value)


def _problem(record: Patch) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*(\.[a-z0-9_]+)+", record.id):
        return "write the id in lower case as group.name, such as 'attention.packed_qkv'."
    if record.how not in get_args(How):
        return f"unknown how={record.how!r}. {suggest(record.how, get_args(How))}"
    if not record.targets:
        return "name at least one target."
    for name in record.targets + record.clears:
        if not (isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)+", name)):
            return f"{name!r} is not a dotted name, such as 'vllm.utils.get_ip'."
    if not all(isinstance(need, Capability) for need in record.needs):
        return "needs takes Capability objects, such as Capability.LORA."
    for release in filter(None, (*record.releases, record.fixed_in)):
        try:
            Version(release)
        except InvalidVersion:
            return f"{release!r} is not a release, such as '0.6.2'."
    parameters = (
        ("wrapped", "instance", "args", "kwargs") if record.how == "wrap" else ("original",)
    )
    try:
        inspect.signature(record.function).bind(*parameters)
    except TypeError:
        return f"with how={record.how!r} the function takes ({', '.join(parameters)})."
    # `python -OO` strips every docstring, this module's among them.
    if not record.reason and __doc__:
        return "give the function a docstring that says why the patch exists."
    return None
