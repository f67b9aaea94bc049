"""Bookkeeping that vLLM's block managers lack. `stock` is the method that is surrounded."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from vllm_hijack.runtime.serving.guard import Failed

from vllm.core.interfaces import AllocStatus
from vllm.sequence import SequenceStatus
from vllm.utils import Device, cdiv


def can_swap_in(stock: Any, manager: Any, seq_group: Any, num_lookahead_slots: int) -> Any:
    verdict = stock(manager, seq_group, num_lookahead_slots)
    if verdict is not AllocStatus.OK:
        return verdict
    # Forks that shared blocks come back with a copy each, unless prefix caching joins them again.
    sequences = seq_group.get_seqs(status=SequenceStatus.SWAPPED)
    most = sum(cdiv(s.get_len() + num_lookahead_slots, manager.block_size) for s in sequences)
    free, total = manager.get_num_free_gpu_blocks(), manager.num_total_gpu_blocks
    if most <= free:
        return verdict
    if free < total:
        return AllocStatus.LATER
    return verdict if manager.enable_caching and len(sequences) > 1 else AllocStatus.NEVER


def give_up(scheduler: Any, group: Any) -> Any:
    """End a request that can be neither swapped nor recomputed, in place of preempting it.

    Only the swapped queue can report a request as unable to run, so it leaves by way of that.
    """
    from vllm.core.scheduler import PreemptionMode

    for sequence in group.get_unfinished_seqs():
        scheduler.free_seq(sequence)
        sequence.status = SequenceStatus.SWAPPED
        sequence.stop_reason = Failed("The cache and swap space are full. Lower n, or try later.")
    return PreemptionMode.SWAP


def was_given_up(group: Any) -> bool:
    return any(isinstance(sequence.stop_reason, Failed) for sequence in group.get_seqs())


def allocate_block_id(stock: Any, allocator: Any) -> int:
    block_id: int = stock(allocator)
    _filled(allocator).discard(block_id)
    return block_id


def mark_blocks_as_computed(
    stock: Any, manager: Any, seq_group: Any, token_chunk_size: int
) -> None:
    """Called for each request of a step that is about to run."""
    stock(manager, seq_group, token_chunk_size)
    if not manager.enable_caching:
        return
    filled, size = _filled(manager.block_allocator._allocators[Device.GPU]), manager.block_size
    for sequence in seq_group.get_seqs(status=SequenceStatus.RUNNING):
        start = sequence.get_len() - 1
        if sequence.is_prefill():
            start = sequence.data.get_num_computed_tokens()
        table = manager.get_block_table(sequence)
        filled.update(table[start // size : (start + token_chunk_size) // size])


def get_common_computed_block_ids(stock: Any, manager: Any, seqs: list[Any]) -> list[int]:
    filled = _filled(manager.block_allocator._allocators[Device.GPU])
    # Stock's list also passes over gaps, though the runner takes it for a prefix.
    pairs = zip(stock(manager, seqs), manager.get_block_table(seqs[0]))
    return [own for _, own in takewhile(lambda p: p[0] == p[1] and p[0] in filled, pairs)]


def _filled(allocator: Any) -> set[int]:
    """The allocator's blocks in which every slot has been written."""
    return vars(allocator).setdefault("filled_block_ids", set())
