"""Every process of an engine is patched alike, and ends with it."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, layer, patch
from vllm_hijack.core.log import logger
from vllm_hijack.core.settings import exported

_PROCESSES = "vllm.executor.multiproc_gpu_executor.MultiprocessingGPUExecutor"
_RAY = "vllm.executor.ray_gpu_executor.RayGPUExecutor"


@patch(
    "executor.handover",
    (f"{_PROCESSES}._init_executor", f"{_RAY}._init_workers_ray"),
    expect=("(self)", "(self, placement_group, **ray_remote_kwargs)"),
    required=True,
)
def handover(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Hand the driver's profile to its workers, whole: they may not have its file or variables."""
    if instance.uses_ray:
        variables = kwargs.setdefault("runtime_env", {}).setdefault("env_vars", {})
        variables.update(layer.handover())
        wrapped(*args, **kwargs)
    else:
        with exported(layer.handover()):
            wrapped(*args, **kwargs)


@patch(
    "executor.roll_call",
    (
        "vllm.worker.worker_base.WorkerWrapperBase.init_worker",
        f"{_PROCESSES}._run_workers",
        f"{_RAY}._run_workers",
    ),
    how="decorate",
    expect=("(self, *args, **kwargs)", "(self, method, ...)"),
    required=True,
)
def roll_call(original: Any) -> Any:
    """Stop the start if a worker's plan is not the driver's.

    It is asked before the workers join their groups, where a missing one would be waited for.
    """

    # Plain functions, because Ray pickles an actor's methods, and a proxy doesn't survive that.
    def init_worker(self: Any, *args: Any, **kwargs: Any) -> None:
        from vllm_hijack.runtime import processes

        original(self, *args, **kwargs)
        setattr(self.worker, processes.ROLL_CALL, processes.describe_plan)

    def run_workers(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "init_device":
            from vllm_hijack.runtime import processes

            try:
                processes.call_roll(lambda question: original(self, question))
            except BaseException:
                self.shutdown()
                raise
        return original(self, method, *args, **kwargs)

    return init_worker if original.__name__ == "init_worker" else run_workers


@patch(
    "executor.no_orphans",
    (
        "vllm.executor.multiproc_worker_utils._run_worker_process",
        "vllm.engine.multiprocessing.engine.run_mp_engine",
    ),
    how="decorate",
    expect=("(worker_factory, ...)", "(engine_args, ...)"),
)
def no_orphans(original: Any) -> Any:
    """End a worker, or the API server's engine, when the process that started it is killed."""

    def run(*args: Any, **kwargs: Any) -> Any:
        import multiprocessing

        from vllm_hijack.runtime.processes import end_with_parent

        if multiprocessing.parent_process():
            end_with_parent()
        return original(*args, **kwargs)

    return run


@patch(
    "executor.safe_fork",
    "vllm.executor.multiproc_worker_utils.ProcessWorkerWrapper.__init__",
    expect="(self, ...)",
    needs=Capability.PORTABLE_RUNTIME,
    required=True,
)
def safe_fork(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Fork workers from a new thread, so that they can compute on several threads.

    OpenMP keeps a pool for each thread that has used it. A fork of such a thread waits without
    end for the pool's members, which were not copied.
    """
    from concurrent.futures import Future
    from threading import Thread

    done: Future[None] = Future()

    def start() -> None:
        try:
            done.set_result(wrapped(*args, **kwargs))
        except BaseException as error:
            done.set_exception(error)

    Thread(target=start).start()
    done.result()


@patch(
    "executor.fail_loudly",
    (
        "vllm.worker.worker_base.WorkerBase.start_worker_execution_loop",
        "vllm.spec_decode.spec_decode_worker.SpecDecodeWorker.start_worker_execution_loop",
    ),
    expect="(self)",
    needs=Capability.PORTABLE_RUNTIME,
)
def fail_loudly(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """End a worker whose step raises. Otherwise the driver waits for it in the next collective."""
    import os

    try:
        wrapped(*args, **kwargs)
    except Exception:
        logger.exception("A step failed, so this worker ends")
        os._exit(1)
