"""Show that a patch is needed: a check passes with it, and fails with it skipped."""

import os

from support.engines import Failure, attempt, outcome


def with_and_without(checks, *args):
    """In a child. `checks` maps a patch's id to a function that raises without that patch."""
    import vllm_hijack

    import vllm  # noqa: F401

    results = {patch: [] for patch in checks}
    for patch, check in checks.items():
        for skip in ("", patch):
            vllm_hijack.undo()
            os.environ["VLLM_HIJACK_SKIP"] = skip
            vllm_hijack.apply()
            results[patch].append(attempt(check, *args))
    return results


def assert_needed(results):
    patched, skipped = results
    outcome(patched)
    assert isinstance(skipped, Failure), "the check passes without the patch"
