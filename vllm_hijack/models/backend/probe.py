"""Find out how a model may be run, by experiments on a stand-in for it. No name decides."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from transformers import cache_utils

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.backend import experts, mixers, own_cache, packed
from vllm_hijack.models.backend.build import build_empty, call, local_keys, logits_of, shortened
from vllm_hijack.models.backend.census import Census
from vllm_hijack.models.backend.layers import TOKENS, NotPaged, Recorder, Trial
from vllm_hijack.models.backend.plan import Parts, Plan
from vllm_hijack.models.backend.probe_ranks import split_plan
from vllm_hijack.models.backend.probe_stages import staged_plan
from vllm_hijack.models.backend.stand_in import StandIn, Transfers, alike, brief, sandbox
from vllm_hijack.models.experts import are_fused
from vllm_hijack.runtime.states import Prompt, Step

# A probe's few tokens are all within such an index's budget, and so would show nothing.
_INDEXED = set(getattr(cache_utils, "ALL_COMPRESSED_CACHES", ()))
_LONGER = tuple(range(5, 7 + own_cache.SHORTEST))
# Outputs of the head that show a scale, a cap, and whether that is all there is.
_RAMP = (2.0**-10, 2.0**30, -20.0, -3.0, 1.0, 7.0, 40.0)


class _NotCausal(Exception):
    """Steps and the whole sequence disagree."""


class Engine(NamedTuple):
    """What a plan depends on, beside the model."""

    #: The most tokens in a sequence.
    length: int
    ranks: int = 1
    stages: int = 1
    quantised: bool = False


def make_plan(hf_class: type, hf_config: Any, engine: Engine) -> Plan:
    """Raises UnsupportedError if there is none."""
    hf_config = shortened(hf_config, _scan_keys(hf_config))
    empty = partial(build_empty, hf_class, hf_config, packed.NAME)
    with sandbox():
        try:
            plan = _paged(empty, engine)
        except NotPaged as reason:
            why = str(reason)
        except Exception as error:  # the model's code, which may raise anything
            why = f"its code fails with another attention or on packed tokens ({brief(error)})"
        else:
            plan = plan if engine.stages == 1 else staged_plan(empty(), plan, engine.stages)
            return plan if engine.ranks == 1 else split_plan(empty(), plan, engine.ranks)
        # Some models' caches and masks disagree, but only past the window.
        short = shortened(hf_config, local_keys(hf_config, engine.length))
        way, parts = _way_to_step(hf_class, short)
    return Plan(parts=parts, why_not_paged=why, way=way, why_eager="it keeps its own cache")


def _paged(empty: Callable[[], Any], engine: Engine) -> Plan:
    """Check that, attention and mixers aside, a token's result depends on it and its position."""
    try:
        model = empty()
    except KeyError:  # a table of attention classes, by the implementation's name
        raise NotPaged("its code predates transformers' attention interface") from None
    if set(getattr(model.config.get_text_config(), "layer_types", None) or ()) & _INDEXED:
        raise NotPaged("its attention picks or compresses keys by an index of the sequence")
    length, everyone = max(engine.length, len(TOKENS)), slice(None)
    with StandIn(model) as stand_in:
        alone, census = Recorder(model, length), Census(model, len(TOKENS))
        finder = mixers.Finder(model, census)
        with census.watching():
            scale, cap = _run_as_transformers_does(model, alone, finder.cache)
        found = finder.mixers()
        if not (alone.layers or found):
            raise NotPaged(
                "its code predates transformers' attention interface, or has no attention"
            )
        trial = Trial(model, found)
        if not trial.prompt().agrees(everyone, alone, everyone):
            raise NotPaged("it computes otherwise when it is given positions and no cache")
        if not (_mixers_keep_apart if found else _tokens_keep_apart)(trial, alone, length):
            raise NotPaged(
                "its tokens affect each other outside attention, as in a convolution, a "
                "state-space layer, positions taken from a shape, or rope that follows the length"
            )

        stand_in.waits.clear()
        plain = (own for _, own in experts.plain_in(model))
        fused = [
            m for m in plain if are_fused(m.down_proj.shape[-1], engine.ranks, engine.quantised)
        ]
        for module in (*fused, *experts.clamped_in(model)):  # the kernels in their place never wait
            module.forward = partial(stand_in.unnoted, module.forward)
        inputs = torch.tensor(TOKENS[-1:]), torch.tensor([len(TOKENS) - 1])
        step = Step((), torch.tensor([0]))
        with Transfers(stand_in.waits):
            last = trial.run(*inputs, step)
        waits = ", ".join(dict.fromkeys(stand_in.waits))
        if not last.agrees(everyone, alone, [-1]):
            raise NotPaged("it computes a single token otherwise than several")

    why_eager = (
        f"its forward synchronises with the host ({waits}), as mixtures of experts and dynamic "
        "rope do"
    )
    return Plan(
        layers=tuple(alone.layers),
        mixers=tuple(run.mixer._replace(state_bytes=run.state_bytes) for run in trial.mixers),
        parts=census.parts(),
        logit_scale=scale,
        logit_cap=cap,
        why_eager=why_eager if waits else None,
    )


def _tokens_keep_apart(trial: Trial, alone: Recorder, length: int) -> bool:
    # A NaN shows a leak however faint. Another order and other company show what a NaN can't:
    # positions taken from a shape, routing by capacity, frequencies set by the longest.
    return _agrees(trial, alone, [3, 5, None, 0, 4, 2], length, None)


def _mixers_keep_apart(trial: Trial, alone: Recorder, length: int) -> bool:
    """Run two copies and a spoilt one in chunks and decodes. Slot 0 ends before the last token."""

    def step(decodes: list[int], *prompts: tuple[int, int, int, bool]) -> Step:
        own = [Prompt(slice(start, end), slot, first) for start, end, slot, first in prompts]
        return Step(own, torch.tensor(decodes, dtype=torch.long))

    firsts = step([], (0, 3, 0, True), (3, 4, 1, True), (4, 5, 2, True))
    steps = (
        ([0, 1, 2, None, 0], firsts),
        ([1, 2, 3, 4, None, 3], step([1, 0], (0, 4, 2, False))),
        ([4, None, 5], step([0, 1, 2])),
    )
    for resumes in (True, False):
        for run in trial.mixers:
            run.mixer = run.mixer._replace(resumes=resumes)
        if all(_agrees(trial, alone, rows, length, own) for rows, own in steps):
            return True
    return False


def _agrees(
    trial: Trial, alone: Recorder, rows: list[int | None], length: int, step: Step | None
) -> bool:
    """Whether these rows of `alone` recur in one step. None is a NaN at the last position."""
    positions = torch.tensor([length - 1 if own is None else own for own in rows])
    spoilt, others = rows.index(None), [n for n, own in enumerate(rows) if own is not None]

    def spoil(embedding: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output.index_fill(-2, torch.tensor([spoilt]), torch.nan)

    with trial.model.get_input_embeddings().register_forward_hook(spoil):
        mixed = trial.run(torch.tensor(TOKENS)[positions % len(TOKENS)], positions, step)
    return mixed.agrees(others, alone, positions[others])


def _run_as_transformers_does(
    model: Any, recorder: Recorder, cache: Any = None
) -> tuple[float, float | None]:
    """Record the forward of `TOKENS`, and return the scale and the cap of its logits."""
    ramps = []

    def at_head(head: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        recorder.tensors.append(inputs[0][0])
        ramps.append(torch.zeros_like(output))
        ramps[0][..., : len(_RAMP)] = torch.tensor(_RAMP)
        return ramps[0].clone()

    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise NotPaged("its head is no linear layer")
    with packed.attending(recorder), head.register_forward_hook(at_head):
        ids = torch.tensor([TOKENS])
        inputs = {"attention_mask": torch.ones_like(ids), "use_cache": True, "cache": cache}
        logits = logits_of(call(model, ids, **inputs))
    scale, top = float(logits[0, 0]) / _RAMP[0], float(logits[0, 1])
    cap = top if top < scale * _RAMP[1] / 2 else None
    if len(ramps) != 1 or not torch.allclose(
        packed.finish_logits(ramps[0][0, :, : logits.shape[1]], scale, cap), logits, atol=1e-5
    ):
        raise NotPaged("its logits are more than its head's output, scaled and capped")
    return scale, cap


def _scan_keys(hf_config: Any) -> list[str]:
    """A state-space scan pads its input to a chunk, and takes memory for the square of that."""
    settings = vars(hf_config.get_text_config())
    return [key for key in ("chunk_size", "mamba_chunk_size") if settings.get(key)]


def _way_to_step(hf_class: type, hf_config: Any) -> tuple[str, Parts]:
    """The best way in which steps give what one forward over the whole sequence gives."""
    for way in own_cache.WAYS:
        try:
            model = build_empty(hf_class, hf_config, "eager")
            with StandIn(model):
                step, census = own_cache.Stepper(model, way), Census(model, len(TOKENS))
                _check_steps(step, cached=way != "uncached")
                with census.watching():
                    step(_LONGER, step(_LONGER[:-1], {})[1])
        except Exception as error:
            fault = error
        else:
            return way, census.parts()
    if isinstance(fault, _NotCausal):
        raise UnsupportedError(
            f"{hf_class.__name__} is not causal with this config: a token's logits depend on what "
            "follows it. Serve a decoder; some classes need is_decoder=true."
        )
    raise UnsupportedError(
        f"{hf_class.__name__} fails on token ids alone ({brief(fault)}). Check that it generates "
        "text with this transformers and torch, without vLLM."
    ) from fault


def _check_steps(step: own_cache.Stepper, cached: bool) -> None:
    whole = step(_LONGER, {}, len(_LONGER))[0]
    if not alike(step(_LONGER[:3] + _LONGER[:2:-1], {}, len(_LONGER))[0][:3], whole[:3]):
        raise _NotCausal
    cache: dict[str, Any] = {}
    for length in range(own_cache.SHORTEST, len(_LONGER) + 1):
        # A copy, as a fork gets; and another sequence in between, as in a batch.
        logits, cache = step(_LONGER[:length], copy.deepcopy(cache))
        if bool(cache) != cached or not alike(logits[0], whole[length - 1]):
            raise _NotCausal
        step(TOKENS, {})
