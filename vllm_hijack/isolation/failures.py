"""When a step raises, find the requests that cause it, and fail only those."""

from __future__ import annotations

import asyncio
import traceback
import weakref
from operator import attrgetter
from typing import Any

from vllm_hijack.compat import configs, requests
from vllm_hijack.core.errors import Failed
from vllm_hijack.core.log import logger

_MOVES = ("blocks_to_swap_in", "blocks_to_swap_out", "blocks_to_copy")
#: On an executor whose steps can be run a second time: a weak reference to its engine.
_ENGINE = "hijack_engine"


def watch(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # Other workers would be left waiting in a collective.
    if self.parallel_config.world_size == 1 and configs.keeps_only_paged_state(self):
        setattr(self.model_executor, _ENGINE, weakref.ref(self))


def execute_model(self: Any, execute_model_req: Any, *, original: Any) -> Any:
    moves, step = _parts(self, execute_model_req)
    if step is None:
        return original(self, execute_model_req)
    if moves:
        original(self, moves)
    try:
        return original(self, step)
    except Exception as error:
        return _settle(self, *_retry(self.driver_worker, step, error))


async def execute_model_async(self: Any, execute_model_req: Any, *, original: Any) -> Any:
    moves, step = _parts(self, execute_model_req)
    if step is None:
        return await original(self, execute_model_req)
    if moves:
        await original(self, moves)
    try:
        return await original(self, step)
    except Exception as error:
        return _settle(self, *await asyncio.to_thread(_retry, self.driver_worker, step, error))


def _parts(executor: Any, request: Any) -> tuple[Any, Any]:
    """The moves of cache blocks, which must happen exactly once, and the rest, which may repeat."""
    if not (hasattr(executor, _ENGINE) and request.seq_group_metadata_list):
        return None, None
    if not any(attrgetter(*_MOVES)(request)):
        return None, request
    if request.num_lookahead_slots:  # speculation can't take a step with no sequence
        return None, None
    moves = _changed(request, seq_group_metadata_list=[], async_callback=None)
    return moves, _changed(request, **{name: [] for name in _MOVES})


def _changed(request: Any, **changes: Any) -> Any:
    from msgspec.structs import replace

    return replace(request, **changes)


def _retry(worker: Any, step: Any, error: Exception) -> tuple[list[Any], dict[str, Failed]]:
    """Run the step in halves. Returns an output for each request, and why some have none."""
    from vllm.sequence import CompletionSequenceGroupOutput

    # They may hold what filled the memory. The first is our caller's, which clearing would close.
    traceback.clear_frames(error.__traceback__ and error.__traceback__.tb_next)
    failed: dict[str, Failed] = {}

    def run(groups: list[Any]) -> list[Any]:
        part = _changed(step, seq_group_metadata_list=groups, num_lookahead_slots=0)
        return worker.execute_model(part)[0].outputs

    def in_halves(groups: list[Any]) -> list[Any]:
        try:
            return run(groups)
        except Exception as own:
            if len(groups) == 1:
                logger.exception("The request %s fails in a step of its own", groups[0].request_id)
                cause = f"{type(own).__name__}: {str(own)[:500]}"
                failed[groups[0].request_id] = Failed(f"The model can't run this request: {cause}")
                return [CompletionSequenceGroupOutput([], None)]
        return in_halves(groups[: len(groups) // 2]) + in_halves(groups[len(groups) // 2 :])

    try:
        run([_plainest_request()])
    except Exception as also:
        logger.error("Even a request of one token fails, with %r, so the engine is broken", also)
        raise error from None
    logger.warning("A step failed with %r, so its requests run in parts", error)
    return in_halves(step.seq_group_metadata_list), failed


def _plainest_request() -> Any:
    """One token, and no cache blocks, as in vLLM's own profiling run."""
    from vllm import SamplingParams
    from vllm.sequence import SequenceData, SequenceGroupMetadata

    data = {-1: SequenceData.from_seqs([0])}
    return SequenceGroupMetadata("probe", True, data, SamplingParams(temperature=0), None)


def _settle(executor: Any, outputs: list[Any], failed: dict[str, Failed]) -> list[Any]:
    from vllm_hijack.runtime.blocks import forget_computed

    from vllm.model_executor.layers.sampler import SamplerOutput

    engine = getattr(executor, _ENGINE)()
    [scheduler], [context] = engine.scheduler, engine.scheduler_contexts
    for group in [group for group in scheduler.running if group.request_id in failed]:
        for sequence in requests.unfinished(group):
            sequence.stop_reason = failed[group.request_id]
            forget_computed(scheduler.block_manager, sequence)
        scheduler.abort_seq_group(group.request_id)
        context.scheduler_outputs.ignored_seq_groups.append(group)  # which the engine reports
    return [SamplerOutput(outputs)]
