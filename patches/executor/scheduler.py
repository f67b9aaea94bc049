"""Repairs to the scheduler and its v2 block manager, for features that fail only together."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch
from vllm_hijack.compat.targets import block_manager


@patch(
    "executor.preemption_mode",
    (
        "vllm.core.scheduler.Scheduler._preempt",
        {"0.6.2": "vllm.core.block_manager_v1.BlockSpaceManagerV1.can_swap_in", "0.6.3.post1": ""},
        block_manager("can_swap_in"),
    ),
    expect="(self, seq_group, ...)",
)
def preemption_mode(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Preempt each request in a way that vLLM can resume, whatever `preemption_mode` says.

    It can't recompute a request of several sequences: an assertion ends the engine. So does a lack
    of swap space. And it swaps a half-done prefill back in only for a step that fits all the rest,
    which may never come.
    """
    from vllm_hijack.runtime import blocks

    group = args[0] if args else kwargs["seq_group"]
    if wrapped.__name__ == "can_swap_in":
        return blocks.AllocStatus.NEVER if blocks.was_given_up(group) else wrapped(*args, **kwargs)
    mode, several = instance.user_specified_preemption_mode, group.num_seqs() > 1
    swap = several or (mode == "swap" and not group.is_prefill())
    if swap and not instance.block_manager.can_swap_out(group):
        if several:
            return blocks.give_up(instance, group)
        swap = False
    instance.user_specified_preemption_mode = "swap" if swap else "recompute"
    try:
        return wrapped(*args, **kwargs)
    finally:
        instance.user_specified_preemption_mode = mode


@patch(
    "executor.swap_room",
    block_manager("can_swap_in"),
    how="decorate",
    expect="(self, seq_group, num_lookahead_slots)",
    needs=Capability.SWAP,
    fixed_in="0.6.3",
)
def swap_room(original: Any) -> Any:
    """Swap a request in only if its next token fits too. v2 runs out of blocks in mid-step."""
    from vllm_hijack.runtime import blocks

    return lambda *args, **kwargs: blocks.can_swap_in(original, *args, **kwargs)


@patch(
    "executor.filled_blocks",
    (
        block_manager("mark_blocks_as_computed"),
        block_manager("get_common_computed_block_ids"),
        "vllm.core.block.prefix_caching_block.PrefixCachingBlockAllocator._allocate_block_id",
    ),
    how="decorate",
    expect=("(self, seq_group, token_chunk_size)", "(self, seqs)", "(self)"),
    needs=Capability.PREFIX_CACHING,
)
def filled_blocks(original: Any) -> Any:
    """Count a block as a cached prefix only once it has been computed.

    v2 counts all of a prompt's blocks from its first chunk on. If the request is then aborted or
    preempted, the next one with that prefix reads blocks that were never written.
    """
    from vllm_hijack.runtime import blocks

    method = getattr(blocks, original.__name__.lstrip("_"))
    return lambda *args, **kwargs: method(original, *args, **kwargs)
