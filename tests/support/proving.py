"""`verify` for many models, with one engine process for all: importing vLLM is most of its time."""

import gc
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

from support.engines import engine_arguments
from support.process import TIMEOUT
from vllm_hijack.verify import reference, verdict
from vllm_hijack.verify.packs import with_pack


def _start(environment):
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    import vllm_hijack

    vllm_hijack.apply()
    import vllm  # noqa: F401

    gc.freeze()


def _work(job):
    from vllm_hijack.verify import engine

    gc.collect()
    return engine.work(**job)


@contextmanager
def prover(*packs, **environment):
    """Gives a function from a checkpoint and `LLM`'s arguments to the report of `verify`."""
    with ExitStack() as stack:
        for pack in packs:
            environment = stack.enter_context(with_pack(Path(pack), environment))
        pool = stack.enter_context(
            ProcessPoolExecutor(1, get_context("spawn"), _start, [environment])
        )

        def prove(model, **arguments):
            unset = {"max_model_len": None, "revision": None, "trust_remote_code": False}
            request = verdict.Request(engine_arguments(model, **{**unset, **arguments}), 90, 6)
            with tempfile.TemporaryDirectory() as folder:

                def run_part(title, part, **job):
                    if part == "reference":
                        assert "vllm" not in sys.modules
                        return reference.judge(folder, **job)
                    return pool.submit(_work, {"folder": folder, **job}).result(TIMEOUT)

                return verdict.examine(request, run_part)[0]

        yield prove


def passed(report):
    return {check["name"]: check["passed"] for check in report["checks"]}


ALL_PASSED = {"logits": True, "batching": True, "prefix caching": True}
