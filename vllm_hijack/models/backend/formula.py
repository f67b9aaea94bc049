"""Read what one of transformers' decoder layers computes, and tell if a fused kernel does the same.

The layer's own code runs, with each of its smallest modules left out. What remains is a formula of
sums, products and slices. Any other operation, even one whose result is unused, rules it out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm_hijack.models.backend import packed
from vllm_hijack.runtime.cpu.fusion import Unfit, expect

from vllm.model_executor.layers.linear import LinearBase

#: An operation or a module, and then what it was given. An input is only a name.
Term = Any
_RESHAPES = {"view", "reshape", "transpose", "contiguous", "unsqueeze", "flatten", "unflatten"}
_ARITHMETIC, _LOOKS = {"add", "mul", "neg", "cat", "getitem"}, {"get", "size", "dim"}


class Formula(NamedTuple):
    """The modules of a layer of Llama's shape, whatever their names."""

    qkv: list[nn.Module]
    out: nn.Module
    gate_up: list[nn.Module]
    down: nn.Module
    activation: nn.Module
    #: By their names in `ops.cpu.decoder.Parts`.
    norms: dict[str, nn.Module]
    #: The position or the keyword of the layer's angles, unless it rotates nothing.
    angles: int | str | None
    #: Whether the layer gives its result in a tuple.
    wraps: bool


class _Trace(TorchFunctionMode):
    def __init__(self, inputs: dict[Any, Tensor]) -> None:
        super().__init__()
        # Each tensor is kept, so that no other takes its id.
        self._terms = {id(tensor): (tensor, name) for name, tensor in inputs.items()}

    def term(self, value: Any) -> Term:
        if isinstance(value, (tuple, list)):
            return tuple(map(self.term, value))
        return self._terms.get(id(value), (0, "?"))[1] if isinstance(value, Tensor) else value

    def note(self, tensor: Tensor, term: Term) -> Tensor:
        self._terms[id(tensor)] = tensor, term
        return tensor

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = f.__name__.removeprefix("__").removesuffix("__")
        expect(name in _RESHAPES | _ARITHMETIC | _LOOKS)  # first, as it might write to the input
        result = f(*args, **kwargs or {})
        if name in _RESHAPES:
            return self.note(result, self.term(args[0]))
        if name in _ARITHMETIC:
            return self.note(result, (name, *self.term([*args, *(kwargs or {}).values()])))
        expect(not isinstance(result, Tensor))
        return result

    def module(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        expect(len(args) == 1 and not kwargs)
        width = module.output_size if isinstance(module, LinearBase) else args[0].shape[-1]
        return self._blank(args[0], (*args[0].shape[:-1], width), (module, self.term(args[0])))

    def attend(self, module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Tensor:
        term = ("attend", *self.term([query, key, value]))
        return self._blank(query, query.transpose(1, 2).shape, term)

    def _blank(self, like: Tensor, shape: Any, term: Term) -> Tensor:
        with torch._C.DisableTorchFunction():
            return self.note(like.new_zeros(shape), term)


def read(layer: nn.Module, run: Callable[[], Any], x: Tensor, pairs: Any, size: int) -> Formula:
    """`run` calls the layer on `x` and on `pairs` of cosines and sines. It may raise `Unfit`."""
    angles = {(name, key): own for key in pairs for name, own in zip(("cos", "sin"), pairs[key])}
    trace = _Trace({"x": x, **angles})
    with ExitStack() as stack:
        for module in layer.modules():
            if not module._modules:
                stack.enter_context(_answering(module, partial(trace.module, module)))
        try:
            with packed.attending(trace.attend), trace:
                result = run()
            wraps = isinstance(result, tuple)
            [output] = result if wraps else [result]
            return _matched(trace.term(output), size // 2, wraps)
        except Exception as error:  # the model's code may raise anything, on such stand-ins
            raise Unfit from error


@contextmanager
def _answering(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    own, vars(module)["forward"] = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


def _matched(term: Term, half: int, wraps: bool) -> Formula:
    norms: dict[str, nn.Module] = {}

    def past(name: str, own: Term) -> Term:
        """What the term's norm was given, or else the term."""
        if isinstance(own[0], nn.Module) and not isinstance(own[0], LinearBase):
            expect(norms.setdefault(name, own[0]) is own[0])
            return own[1]
        return own

    def projected(own: Term, norm: str, source: Term) -> nn.Module:
        expect(isinstance(own[0], LinearBase) and own[1] != source == past(norm, own[1]))
        return own[0]

    stream, fed = _both("add", term, lambda first: first[0] == "add")
    down, inner = past("after_mlp", fed)
    (activation, gate), up = _both("mul", inner, lambda first: not isinstance(first[0], LinearBase))
    out, (attend, *qkv) = past("after_attention", _both("add", stream, lambda own: own == "x")[1])
    expect(attend == "attend")
    angles = None
    if qkv[0][0] == "add":
        _, (_, _, (_, angles)), _ = qkv[0]
        qkv[:2] = (_before_rotation(own, angles, half) for own in qkv[:2])
    qkv[:2] = past("query_norm", qkv[0]), past("key_norm", qkv[1])
    first = [projected(own, "before_attention", "x") for own in qkv]
    second = [projected(own, "before_mlp", stream) for own in (gate, up)]
    return Formula(first, out, second, down, activation, norms, angles, wraps)


def _both(operation: str, term: Term, is_first: Callable[[Term], bool]) -> tuple[Term, Term]:
    name, one, other = term
    one, other = (one, other) if is_first(one) else (other, one)
    expect(name == operation and is_first(one))
    return one, other


def _before_rotation(term: Term, angles: int | str, half: int) -> Term:
    x = term[1][1]
    low, high = (("getitem", x, (..., part)) for part in (slice(half), slice(half, None)))
    turned = ("cat", (("neg", high), low), -1)
    expect(term == ("add", ("mul", x, ("cos", angles)), ("mul", turned, ("sin", angles))))
    return x
