import importlib
import sys

import pytest

from vllm_hijack import Capability, PatchError, patch
from vllm_hijack.core.plan import make_plan
from vllm_hijack.core.profile import Profile
from vllm_hijack.core.settings import Settings
from vllm_hijack.core.source import Sources

PLAIN = "def f(a, b=1):\n    return f'{a!r:>{b}} x' + str([None, {**a}, 1.0])\n"
PROFILE = Profile("test", capabilities={"lora": True, "ray": False})


@pytest.fixture
def define(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def define(source, name="f"):
        (tmp_path / "planned.py").write_text(source + "\nraise SystemExit('imported')")
        importlib.invalidate_caches()
        return Sources().find(f"planned.{name}")

    define(PLAIN)
    yield define
    assert "planned" not in sys.modules


def declare(id="test.one", target="planned.f", **options):
    def function(*args):
        """Why."""

    return patch(id, target, **{"expect": "(a, b)", **options})(function)


def decide(*patches, release="0.6.2", skip=()):
    return make_plan(patches, release, PROFILE, skip)


def test_a_fingerprint_is_the_same_on_every_python(define):
    assert define(PLAIN).fingerprint == "7ed510f61b7a"


def test_a_fingerprint_ignores_comments_docstrings_annotations_and_layout(define):
    restyled = '''
def f(a: dict,
      b: int = 1) -> str:
    """Words."""
    # more words
    return (f"{a!r:>{b}}" " x") + str(
        [None, {**a}, 1.0,])
'''
    assert define(restyled).fingerprint == define(PLAIN).fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [("b=1", "b=2"), ("1.0", "1"), ("None", "0"), ("!r", ""), (" x", " y"), ("def", "@d\ndef")],
)
def test_a_fingerprint_sees_a_change_of_code(define, old, new):
    assert define(PLAIN.replace(old, new)).fingerprint != define(PLAIN).fingerprint


@pytest.mark.parametrize(
    ("source", "signature"),
    [
        ("def f(a, /, b, *c, d=1, **e): ...", "(a, /, b, *c, d, **e)"),
        ("async def f(*, a): ...", "async (*, a)"),
        ("class f:\n  def __init__(self, a): ...", "(self, a)"),
        ("try:\n  import x\nexcept ImportError:\n  def f(a): ...", "(a)"),
        ("f = 1", ""),
    ],
)
def test_signatures(define, source, signature):
    assert define(source).signature == signature


@pytest.mark.parametrize(
    ("options", "selected", "reason"),
    [
        ({}, True, "Why."),
        ({"expect": "(a, ...)"}, True, "Why."),
        ({"expect": "(a, b, ...)"}, True, "Why."),
        ({"expect": ("(x)", "(a, b)")}, True, "Why."),
        ({"needs": Capability.LORA, "releases": "0.6.2", "fixed_in": "0.6.3"}, True, "Why."),
        ({"needs": Capability.RAY}, False, "profile test lacks ray"),
        ({"releases": ("0.6.3", "0.6.4")}, False, "for vLLM 0.6.3, 0.6.4 only"),
        ({"fixed_in": "0.6.2"}, False, "needless since vLLM 0.6.2"),
        ({"expect": "(a)"}, False, "signature '(a, b)' where the patch expects '(a)'"),
        ({"expect": "(b, ...)"}, False, "planned.py:1"),
        ({"how": "replace", "expect": "abc"}, False, "has fingerprint"),
        ({"target": ("planned.f", "planned.g")}, False, "does not define g"),
        ({"target": "absent_package.f"}, False, "absent_package is not installed"),
    ],
)
def test_gates(define, options, selected, reason):
    plan = decide(declare(**options))
    assert plan.decisions[0].selected is selected
    assert reason in plan.decisions[0].reason
    assert plan.problems == []


def test_a_required_patch_that_does_not_fit_stops_the_start_unless_skipped_or_superseded(define):
    misfit = declare(expect="(x)", required=True)
    [problem] = decide(misfit).problems
    assert "Required patch test.one" in problem
    assert decide(misfit, skip=["test.one"]).problems == []
    assert decide(misfit, declare("vendor.one", supersedes="test.one")).problems == []


def test_skip_takes_ids_and_groups_as_people_type_them(define):
    patches = [declare("a.one"), declare("a.two"), declare("b.one"), declare("b.two")]
    skip = Settings.read({"VLLM_HIJACK_SKIP": " A , b.one,, "}).skip
    assert [d.patch.id for d in decide(*patches, skip=skip).selected] == ["b.two"]
    with pytest.raises(PatchError, match=r"'b\.tow'.*Did you mean 'b\.two'"):
        decide(*patches, skip=["b.tow"])


def test_two_replacements_conflict_unless_one_supersedes(define):
    fits = {"how": "replace", "expect": define(PLAIN).fingerprint}
    [problem] = decide(declare("a.one", **fits), declare("b.one", **fits)).problems
    assert "a.one and b.one both replace planned.f" in problem
    plan = decide(declare("a.one", **fits), declare("b.one", supersedes="a.one", **fits))
    assert plan.problems == []
    assert [d.reason for d in plan.decisions] == ["superseded by b.one", "Why."]


def test_a_patch_that_is_not_selected_supersedes_nothing(define):
    plan = decide(declare("a.one"), declare("b.one", supersedes="a.one", needs=Capability.RAY))
    assert [d.patch.id for d in plan.selected] == ["a.one"]


def test_bad_claims_to_supersede(define):
    with pytest.raises(PatchError, match=r"Did you mean 'a\.one'"):
        decide(declare("a.one"), declare("b.one", supersedes="a.on"))
    with pytest.raises(PatchError, match=r"a\.one > b\.one > a\.one"):
        decide(declare("a.one", supersedes="b.one"), declare("b.one", supersedes="a.one"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "NoGroup"}, "group.name"),
        ({"target": "vllm:get_ip"}, "not a dotted name"),
        ({"how": "replac"}, "Did you mean 'replace'"),
        ({"needs": "lora"}, "Capability objects"),
        ({"releases": ">=0.6"}, "not a release"),
    ],
)
def test_a_bad_record_is_refused_where_it_is_declared(options, message):
    with pytest.raises(PatchError, match=message):
        declare(**options)


def test_a_record_needs_a_reason_and_the_right_parameters():
    with pytest.raises(PatchError, match="docstring"):
        patch("a.b", "c.d")(lambda wrapped, instance, args, kwargs: None)
    with pytest.raises(PatchError, match=r"takes \(wrapped, instance, args, kwargs\)"):
        patch("a.b", "c.d")(lambda original: None)


@pytest.mark.parametrize(
    ("release", "targets"),
    [("0.6.2", ("planned.old",)), ("0.6.3", ("planned.f",)), ("0.6.3.post1", ("planned.f",))],
)
def test_a_target_may_move_between_releases(define, release, targets):
    define(PLAIN + "def old(a, b): pass")
    moved = declare(target={"0.6.3": "planned.f", "0.6.2": "planned.old"})
    assert [d.patch.targets for d in decide(moved, release=release).selected] == [targets]


def test_a_target_that_is_gone_leaves_the_others(define):
    gone = {"0.6.2": "planned.absent", "0.6.4": ""}
    both, alone = declare(target=[gone, "planned.f"]), declare("test.two", gone, required=True)
    plan = decide(both, alone, release="0.6.4.post1")
    assert [d.patch.targets for d in plan.selected] == [("planned.f",)]
    assert (plan.decisions[1].reason, plan.problems) == ("vLLM 0.6.4.post1 has no such code", [])


def test_naming_a_release_names_its_post_releases_and_not_the_reverse(define):
    assert decide(declare(releases="0.6.3"), release="0.6.3.post1").selected
    assert not decide(declare(releases="0.6.3.post1"), release="0.6.3").selected


def test_a_moved_target_needs_real_releases():
    with pytest.raises(PatchError, match="'latest' is not a release"):
        declare(target={"latest": "planned.f"})
