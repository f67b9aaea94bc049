"""Find out how a model may be run, by experiments on a stand-in for it. No name decides."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.models.backend import experts, own_cache, packed
from vllm_hijack.models.backend.build import build_empty, call, logits_of
from vllm_hijack.models.backend.layers import NotPaged, Recorder, local_keys, record_packed
from vllm_hijack.models.backend.plan import Plan
from vllm_hijack.models.backend.probe_ranks import split_plan
from vllm_hijack.models.backend.stand_in import StandIn, Transfers, alike, brief, sandbox

_TOKENS = (5, 11, 7, 13, 4, 9)
_LONGER = tuple(range(5, 7 + own_cache.SHORTEST))
# Outputs of the head that show a scale, a cap, and whether that is all there is.
_RAMP = (2.0**-10, 2.0**30, -20.0, -3.0, 1.0, 7.0, 40.0)


class _NotCausal(Exception):
    """Steps and the whole sequence disagree."""


def make_plan(hf_class: type, hf_config: Any, length: int, ranks: int = 1) -> Plan:
    """The plan for sequences of up to `length` tokens. Raises UnsupportedError if there is none."""
    hf_config = _shortened(hf_config, _scan_keys(hf_config))
    with sandbox():
        try:
            plan = _paged(hf_class, hf_config, max(length, len(_TOKENS)))
        except NotPaged as reason:
            why = str(reason)
        except Exception as error:  # the model's code, which may raise anything
            why = f"its code fails with another attention or on packed tokens ({brief(error)})"
        else:
            return plan if ranks == 1 else split_plan(hf_class, hf_config, plan, ranks)
        # Some models' caches and masks disagree, but only past the window.
        way = _way_to_step(hf_class, _shortened(hf_config, local_keys(hf_config, length)))
    return Plan(why_not_paged=why, way=way, why_eager="it keeps its own cache")


def _paged(hf_class: type, hf_config: Any, length: int) -> Plan:
    """Check that, attention aside, a token's result depends on that token and its position only."""
    try:
        model = build_empty(hf_class, hf_config, packed.NAME)
    except KeyError:  # a table of attention classes, by the implementation's name
        raise NotPaged("its code predates transformers' attention interface") from None
    tokens, positions = torch.tensor(_TOKENS), torch.arange(len(_TOKENS))
    everyone = slice(None)
    with StandIn(model) as stand_in:
        alone = Recorder(length, model.config)
        scale, cap = _run_as_transformers_does(model, tokens, alone)
        if not record_packed(model, tokens, positions).agrees(everyone, alone, everyone):
            raise NotPaged("it computes otherwise when it is given positions and no cache")

        # A NaN shows a leak however faint. Another order and other company show what a NaN can't:
        # positions taken from a shape, routing by capacity, frequencies set by the longest.
        mixed = torch.tensor([3, 5, length - 1, 0, 4, 2])
        with model.get_input_embeddings().register_forward_hook(_spoil_third):
            shuffled = record_packed(model, tokens[mixed % len(tokens)], mixed)
        unspoilt = [0, 1, 3, 4, 5]
        if not shuffled.agrees(unspoilt, alone, mixed[unspoilt]):
            raise NotPaged(
                "its tokens affect each other outside attention, as in a convolution, a "
                "state-space layer, positions taken from a shape, or rope that follows the length"
            )

        stand_in.waits.clear()
        for module in experts.fused_in(model):  # the kernel that takes their place never waits
            module.forward = partial(stand_in.unnoted, module.forward)
        with Transfers(stand_in.waits):
            last = record_packed(model, tokens[-1:], positions[-1:])
        waits = ", ".join(dict.fromkeys(stand_in.waits))
        if not last.agrees(everyone, alone, [-1]):
            raise NotPaged("it computes a single token otherwise than several")

    if len({layer.kv_heads for layer in alone.layers}) > 1:
        raise NotPaged("its layers differ in their number of key heads")
    why_eager = (
        f"its forward synchronises with the host ({waits}), as mixtures of experts and dynamic "
        "rope do"
    )
    return Plan(
        layers=tuple(alone.layers),
        head_size=max(max(layer.key_size, layer.value_size) for layer in alone.layers),
        logit_scale=scale,
        logit_cap=cap,
        why_eager=why_eager if waits else None,
    )


def _run_as_transformers_does(
    model: Any, tokens: torch.Tensor, recorder: Recorder
) -> tuple[float, float | None]:
    """Record a prompt's forward, and return the scale and the cap of its logits."""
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
        ids = tokens[None]
        logits = logits_of(call(model, ids, attention_mask=torch.ones_like(ids), use_cache=True))
    if not recorder.layers:
        raise NotPaged("its code predates transformers' attention interface, or has no attention")
    scale, top = float(logits[0, 0]) / _RAMP[0], float(logits[0, 1])
    cap = top if top < scale * _RAMP[1] / 2 else None
    if len(ramps) != 1 or not torch.allclose(
        packed.finish_logits(ramps[0][0, :, : logits.shape[1]], scale, cap), logits, atol=1e-5
    ):
        raise NotPaged("its logits are more than its head's output, scaled and capped")
    return scale, cap


def _spoil_third(embedding: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.index_fill(-2, torch.tensor([2]), float("nan"))


def _shortened(hf_config: Any, keys: Iterable[str]) -> Any:
    """A config in which these lengths are less than a probe's prompt."""
    config = copy.deepcopy(hf_config)
    for key in keys:
        setattr(config.get_text_config(), key, 4)
    return config


def _scan_keys(hf_config: Any) -> list[str]:
    """A state-space scan pads its input to a chunk, and takes memory for the square of that."""
    settings = vars(hf_config.get_text_config())
    return [key for key in ("chunk_size", "mamba_chunk_size") if settings.get(key)]


def _way_to_step(hf_class: type, hf_config: Any) -> str:
    """The best way in which steps give what one forward over the whole sequence gives."""
    for way in own_cache.WAYS:
        try:
            model = build_empty(hf_class, hf_config, "eager")
            with StandIn(model):
                _check_steps(own_cache.Stepper(model, way), cached=way != "uncached")
        except Exception as error:
            fault = error
        else:
            return way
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
        step(_TOKENS, {})
