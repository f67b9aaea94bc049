import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# vLLM and Ray report usage and probe for a route by default. Child processes inherit these.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)
for name in [name for name in os.environ if name.startswith(("VLLM_HIJACK_", "VLLM_CPU_"))]:
    del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _transformers_beside_vllm():
    """`TEST_TRANSFORMERS` gives vLLM's processes another release. The judge keeps its own."""
    if release := os.environ.get("TEST_TRANSFORMERS"):
        from support import installs, process

        process.SITES.append(installs.other_transformers(release))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", hidden_size=96)` gives the folder of a tiny random checkpoint."""
    from support.checkpoints import save_tiny

    made = {}

    def get(model_type, **config):
        key = repr((model_type, config))
        if key not in made:
            made[key] = save_tiny(tmp_path_factory.mktemp(model_type), model_type, **config)
        return made[key]

    return get


@pytest.fixture(scope="session")
def transformers_site():
    """`transformers_site("4.45")` gives a folder with that release, to put on a child's path."""
    from support.installs import other_transformers

    return other_transformers
