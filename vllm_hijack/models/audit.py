"""Find out which tensors a class read, and which parameters it filled, however it loads."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch

from vllm_hijack.checkpoint.quantised.stored import Stored
from vllm_hijack.checkpoint.tensors import HEAD, Check, changes_nothing
from vllm_hijack.compat import configs
from vllm_hijack.core.errors import some
from vllm_hijack.models.unfilled import Marks, absent_shards
from vllm_hijack.models.weights import Weights

from vllm.model_executor.models.utils import PPMissingLayer


def audit_first_load(model: Any, model_config: Any, strict: bool) -> None:
    """Have the next `load_weights` refuse an unfilled parameter and, if `strict`, a spare tensor.

    Later calls are left alone: trainers update a running model a few tensors at a time.
    """
    load, done = model.load_weights, False

    def audited(weights: Weights) -> Any:
        nonlocal done
        first, done = not done, True
        return _audit(model, model_config, strict, load, weights) if first else load(weights)

    model.load_weights = audited


def skippable(model: Any, model_config: Any) -> Callable[[str, torch.Tensor], bool]:
    """Tells whether the class is right to leave a tensor unread."""
    # Without the first part of the name, which some checkpoints leave out.
    other_stages = [
        f".{name.split('.', 1)[-1]}."
        for name, module in model.named_modules()
        if isinstance(module, PPMissingLayer)
    ]

    def may_be_skipped(name: str, tensor: torch.Tensor) -> bool:
        if HEAD.search(name) and model_config.hf_text_config.tie_word_embeddings:
            return True  # a head that differs from the embedding has untied them by now
        if model_config.quantization and name.endswith(("k_scale", "v_scale")):
            return True  # for a quantised cache, which may not be in use
        return changes_nothing(name, tensor) or any(part in f".{name}" for part in other_stages)

    return may_be_skipped


def _audit(model: Any, model_config: Any, strict: bool, load: Any, weights: Weights) -> Any:
    names: list[str] = []
    unread: set[str] = set()
    may_be_skipped = skippable(model, model_config)

    def watch() -> Weights:
        for name, tensor in weights:
            names.append(name)
            if strict and not may_be_skipped(name, tensor):
                unread.add(name)
                tensor = _Watched.of(tensor, name, unread)
            yield name, tensor

    marks, check = Marks(model), Check(type(model).__name__)
    guess = "The class was chosen by model_type; you can register another for the architecture."
    try:
        result = load(watch())
    except KeyError:
        check.spare += names[-1:] if strict else ()
        check.finish(guess)
        raise
    check.spare += unread
    unfilled = marks.unfilled()
    if configs.embeds(model_config):  # such an engine never runs the head
        unfilled = [name for name in unfilled if not HEAD.search(name)]
    if unfilled:
        check.others.append(f"no tensor filled {some(unfilled)}")
        check.missing += filter(HEAD.search, unfilled)
        check.missing += {shard for name in unfilled for shard in absent_shards(name, set(names))}
    check.finish(guess if unread else "")
    return result


class _Watched(torch.Tensor):
    """A checkpoint's tensor that strikes its name from a set when anything reads it."""

    label: str
    unread: set[str]

    @classmethod
    def of(cls, tensor: torch.Tensor, label: str, unread: set[str]) -> torch.Tensor:
        if isinstance(tensor, Stored):
            return tensor.watched(partial(unread.discard, label))
        watched: Any = tensor.as_subclass(cls)
        watched.label, watched.unread = label, unread
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, cls):
                value.unread.discard(value.label)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
