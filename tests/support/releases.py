"""Which vLLM release the tests are running on."""

import pytest
from packaging.version import Version

from vllm_hijack.compat.release import identify

RELEASE = identify().release


def since(release):
    return Version(RELEASE) >= Version(release)


def only_since(release, why):
    return pytest.mark.skipif(not since(release), reason=f"before vLLM {release}, {why}")


def only_before(release, why):
    return pytest.mark.skipif(since(release), reason=f"since vLLM {release}, {why}")
