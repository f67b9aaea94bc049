"""Choose which requests vLLM's scheduler sees for a step, so that none waits long for another.

A request sits out while the mask of its guided decoding is being made. And on the portable runtime,
where a step takes as long as its tokens are many, the server's light and heavy requests take turns.
"""

from __future__ import annotations

import copy
import math
import time
from collections import deque
from concurrent.futures import wait
from typing import Any

from vllm_hijack import layer
from vllm_hijack.compat import configs, requests
from vllm_hijack.core.capability import Capability
from vllm_hijack.core.facts import facts_of
from vllm_hijack.isolation.guard import guard_of

#: A request is heavy past this many sequences, or while it computes more prompt tokens than this.
LIGHT_SEQUENCES, LIGHT_TOKENS = 8, 256
_CHUNK = 128
# Most masks take a few milliseconds. Waiting for those keeps their requests in the batch.
_MASK_SECONDS = 0.01
_QUEUES = ("running", "waiting", "swapped")
#: On a scheduler. A weak dictionary would cost each step a call.
_TURNS = "hijack_turns"


def install(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for scheduler in getattr(self, "scheduler", ()):
        setattr(scheduler, _TURNS, Turns(self))


def add_seq_group(original: Any, self: Any, seq_group: Any) -> None:
    original(self, seq_group)
    if turns := getattr(self, _TURNS, None):
        turns.in_use |= turns.concerns(seq_group)


def schedule(self: Any, *, original: Any) -> Any:
    turns = getattr(self, _TURNS, None)
    return turns.schedule(original, self) if turns and turns.in_use else original(self)


class Turns:
    def __init__(self, engine: Any) -> None:
        #: False while no request needs any of this, so that a long queue costs nothing.
        self.in_use = False
        self._can_pause = configs.can_pause_requests(engine)
        shares = layer.on("requests.take_turns") and engine.scheduler_config.policy == "fcfs"
        self._lanes = Lanes(engine) if shares and self._can_pause else None

    def concerns(self, group: Any) -> bool:
        served = self._lanes is not None and requests.place_in_request(group.request_id) is not None
        return served or _is_guided(group)

    def schedule(self, original: Any, scheduler: Any) -> Any:
        whole = {name: getattr(scheduler, name) for name in _QUEUES}
        groups = [group for queue in whole.values() for group in queue]
        chosen = self._with_masks(groups)
        config = scheduler.scheduler_config
        if self._lanes:
            chosen, scheduler.scheduler_config = self._lanes.choose(chosen, scheduler.running)
        shown = {name: [g for g in queue if g in chosen] for name, queue in whole.items()}
        running = _fitting(shown["running"], scheduler)
        if len(running) < len(shown["running"]):
            shown["waiting"] = shown["swapped"] = []
        # vLLM's chunking gives a prefill all the tokens that are left, so it must come last.
        shown["running"] = sorted(running, key=lambda group: group.is_prefill())
        seen = {group for queue in shown.values() for group in queue}
        for name, queue in shown.items():
            setattr(scheduler, name, deque(queue))
        try:
            outputs = original(scheduler)
        finally:
            scheduler.scheduler_config = config
            for name, queue in whole.items():
                getattr(scheduler, name).extend(group for group in queue if group not in seen)
        # vLLM sorts a step by adapter, but its runner needs the prefills first.
        outputs.scheduled_seq_groups.sort(key=lambda own: not own.seq_group.is_prefill())
        # A lane can't preempt the other's requests, so both could go on starting their own over.
        if self._lanes and (outputs.preempted or not outputs.scheduled_seq_groups):
            self._lanes.ran_short(seen)
        self.in_use = len(seen) < len(groups) or any(map(self.concerns, groups))
        return outputs

    def _with_masks(self, groups: list[Any]) -> set[Any]:
        """The groups that wait for no mask."""
        guards = {group: guard_of(group.sampling_params) for group in groups if _is_guided(group)}
        new = [mask for group, guard in guards.items() for mask in guard.order(_outputs(group))]
        masks = [mask for guard in guards.values() for mask in guard.masks]
        if not self._can_pause:
            wait(masks)
        else:  # with nothing else to run, the engine would spin
            wait(masks if len(guards) == len(groups) else new, _MASK_SECONDS)
        return {group for group in groups if group not in guards or guards[group].is_ready()}


class Lanes:
    """Gives the light requests and the heavy ones half of the engine's time each."""

    def __init__(self, engine: Any) -> None:
        self._light = engine.scheduler_config
        # A step must have room for a token of each sequence, but prompts can be cut finer.
        self._heavy = _in_chunks(engine, max(LIGHT_TOKENS, self._light.max_num_seqs))
        self._prompts = _in_chunks(engine, _CHUNK)
        self._heavy_turn, self._since = False, time.monotonic()
        self._owed_to_light = 0.0
        #: A request that found no cache blocks, and how many tokens it had then.
        self._starved: tuple[Any, int] | None = None

    def choose(self, groups: set[Any], running: Any) -> tuple[set[Any], Any]:
        """The groups whose turn it is, and the scheduler's config for them."""
        if self._starved and self._starved[1] != _progress(self._starved[0]):
            self._starved = None
        heavy = set(filter(_is_heavy, groups))
        lanes = {True: heavy, False: groups - heavy}
        if self._starved:  # the other lane takes no further blocks, or it might wait for ever
            lanes[not _is_heavy(self._starved[0])].intersection_update(running)
        now = time.monotonic()
        self._owed_to_light += (now - self._since) * (1 if self._heavy_turn else -1)
        if lanes[True] and lanes[False]:
            self._heavy_turn = self._owed_to_light < 0
        else:
            self._heavy_turn, self._owed_to_light = bool(lanes[True]), 0.0
        self._since = now
        if not self._heavy_turn:
            return lanes[False], self._light
        only_prompts = all(group.is_prefill() for group in lanes[True])
        return lanes[True], self._prompts if only_prompts else self._heavy

    def ran_short(self, groups: set[Any]) -> None:
        self._owed_to_light = 0.0  # the time since makes it the other lane's turn
        if self._starved is None and (waiting := [g for g in groups if not g.is_finished()]):
            oldest = min(waiting, key=lambda group: group.arrival_time)
            self._starved = oldest, _progress(oldest)


def _in_chunks(engine: Any, tokens: int) -> Any:
    """The scheduler's config, with prompts computed in short chunks if the model allows that."""
    from vllm_hijack.models.rotary import fixed_up_to

    model, config, profile = engine.model_config, engine.scheduler_config, layer.active_profile()
    vision = facts_of(model).vision
    whole_prompts = (
        not profile.supports(Capability.CHUNKED_PREFILL)
        or profile.supports(Capability.STATIC_SHAPES)
        or engine.speculative_config
        or engine.cache_config.sliding_window
        or (vision.blocks if vision else model.is_multimodal_model)
        or configs.embeds(model)
        or configs.is_encoder_decoder(model)
        or model.max_model_len > fixed_up_to(model.hf_text_config)
    )
    if whole_prompts:
        return config
    block, chunked = engine.cache_config.block_size, copy.copy(config)
    tokens = math.ceil(tokens / block) * block
    if not (config.chunked_prefill_enabled and config.max_num_batched_tokens < tokens):
        chunked.chunked_prefill_enabled, chunked.max_num_batched_tokens = True, tokens
    return chunked


def _is_heavy(group: Any) -> bool:
    if (place := requests.place_in_request(group.request_id)) is None:
        return False
    samples = requests.sequences_of(group.sampling_params) if group.sampling_params else 1
    if (place + 1) * samples > LIGHT_SEQUENCES:
        return True
    return group.is_prefill() and (place + 1) * group.seqs[0].get_len() > LIGHT_TOKENS


def _fitting(running: list[Any], scheduler: Any) -> list[Any]:
    """Those that one step can hold. More than that may have begun while some sat out."""
    room, adapters, fitting = scheduler.scheduler_config.max_num_seqs, {0}, []
    slots = scheduler.lora_config.max_loras if scheduler.lora_config else 0
    for group in running:
        size = group.get_max_num_running_seqs()
        if size <= room and (group.lora_int_id in adapters or len(adapters) <= slots):
            room -= size
            adapters.add(group.lora_int_id)
            fitting.append(group)
    return fitting


def _is_guided(group: Any) -> bool:
    guard = guard_of(group.sampling_params)
    return guard is not None and guard.guide is not None


def _outputs(group: Any) -> list[tuple[int, ...]]:
    return [tuple(sequence.get_output_token_ids()) for sequence in requests.unfinished(group)]


def _progress(group: Any) -> int:
    return -1 if group.is_finished() else sum(s.get_output_len() for s in group.seqs)
