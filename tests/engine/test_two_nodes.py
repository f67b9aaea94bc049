"""Ray across two nodes that are network namespaces, with the profile set only on the driver.

It takes too long for CI, so it runs only with TEST_TWO_NODES=1.
"""

import asyncio
import os
import pickle
import socket
import sys
from pathlib import Path

import pytest

from support.cluster import can_make_namespaces, two_nodes
from support.engines import attempt, complete_async, make_async_engine, outcome
from support.process import run
from support.reference import assert_matches

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_TWO_NODES"), reason="set TEST_TWO_NODES")
CASES = {"tensor": {"tensor_parallel_size": 2}, "pipeline": {"pipeline_parallel_size": 2}}


async def generate(model, **sizes):
    import ray

    def whereabouts(*_):
        import vllm_hijack.layer

        network = os.readlink("/proc/self/ns/net")
        return socket.gethostname(), network, vllm_hijack.layer.active_profile().name

    engine = make_async_engine(model, distributed_executor_backend="ray", **sizes)
    executor = engine.engine.model_executor
    try:
        places = ray.get([worker.__ray_call__.remote(whereabouts) for worker in executor.workers])
        return await complete_async(engine), [whereabouts(), *places]
    finally:
        engine.shutdown_background_loop()
        executor.shutdown()


def drive(model):
    import vllm_hijack

    vllm_hijack.status()
    Path(os.environ["VLLM_HIJACK_PROFILE"]).unlink()  # the nodes share their files
    results = {name: attempt(asyncio.run, generate(model, **CASES[name])) for name in CASES}
    Path("results.pickle").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    if not can_make_namespaces():
        pytest.skip("this needs `unshare -rn`, nsenter, ip and veth")
    folder = tmp_path_factory.mktemp("driver")
    (folder / "mine.toml").write_text('extends = "cpu"')
    code = f"import {Path(__file__).stem} as test; test.drive({str(tiny('llama'))!r})"
    with two_nodes(cpus=1) as (head, env):
        env["VLLM_HIJACK_PROFILE"] = folder / "mine.toml"
        run(*head, sys.executable, "-c", code, env=env, path=[Path(__file__).parent], cwd=folder)
    return pickle.loads((folder / "results.pickle").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_worker_on_the_other_node_gives_transformers_results(results, tiny, case):
    result, places = outcome(results[case])
    assert_matches(tiny("llama"), result)
    hosts, networks, profiles = zip(*places)
    assert (hosts, profiles) == (("head", "other"), ("mine", "mine"))
    assert len({*networks, os.readlink("/proc/self/ns/net")}) == 3
