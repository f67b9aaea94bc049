"""The patch record: all that the plan, the catalogue and the patcher know about one patch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Callable, Literal, Union, get_args

from packaging.version import InvalidVersion, Version

from vllm_hijack.core.capability import Capability
from vllm_hijack.core.errors import PatchError, suggest

How = Literal["wrap", "decorate", "replace"]
#: A dotted name, or the name from each release on. An empty name means that it is gone.
Target = Union[str, Mapping[str, str]]


@dataclass(frozen=True)
class Patch:
    """Made by `patch`, which describes the fields."""

    id: str
    #: For each target, pairs of a first release and the name from then on, oldest first.
    places: tuple[tuple[tuple[str, str], ...], ...]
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
    def targets(self) -> tuple[str, ...]:
        """Every dotted name that is patched, on one release or another."""
        return tuple(dict.fromkeys(name for place in self.places for _, name in place if name))

    def on(self, release: str) -> Patch:
        """The record with only the targets of this release."""
        reached = ([p for p in place if Version(p[0]) <= Version(release)] for place in self.places)
        return replace(self, places=tuple(tuple(place[-1:]) for place in reached))

    def excuse(self, release: str) -> str | None:
        """Why the patch is not for this release, if it is not."""
        version = Version(release)
        if self.fixed_in and version >= Version(self.fixed_in):
            return f"needless since vLLM {self.fixed_in}"
        # Naming a release names its post-releases too.
        names = {version, Version(version.base_version)}
        if self.releases and names.isdisjoint(map(Version, self.releases)):
            return f"for vLLM {', '.join(self.releases)} only"
        return None if self.on(release).targets else f"vLLM {release} has no such code"

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]

    @property
    def summary(self) -> str:
        """The first paragraph of the reason, on one line."""
        return " ".join(self.reason.split("\n\n")[0].split())


def patch(
    id: str,
    target: Target | Iterable[Target],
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
            selects the patch for all of them or for none. One that moved is a mapping from a
            release to its name from then on: `{"0.6.2": "vllm.a.f", "0.6.4": "vllm.b.f"}`.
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
            places=tuple(_place(id, one) for one in _several(target)),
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


def _several(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
        return (value,)
    return tuple(value)


def _place(id: str, target: Target) -> tuple[tuple[str, str], ...]:
    if not isinstance(target, Mapping):
        return (("0", target),)
    for release in target:
        if not _is_release(release):
            raise PatchError(f"Patch {id!r}: {release!r} is not a release, such as '0.6.2'.")
    return tuple(sorted(target.items(), key=lambda pair: Version(pair[0])))


def _is_release(text: str) -> bool:
    try:
        Version(text)
    except (InvalidVersion, TypeError):
        return False
    return True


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
        if not _is_release(release):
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
