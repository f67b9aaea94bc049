"""Numbers and settings that come from a config, each with the expression that gives it."""

from __future__ import annotations

import ast
import operator
from dataclasses import dataclass, field
from typing import Any, Callable

_LONGEST = 100_000
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitXor: operator.xor, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip
_PAIRS: dict[type, type] = {ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}
_OPPOSITES: dict[type, Any] = {**_PAIRS, **{b: a for a, b in _PAIRS.items()}}


class Unreadable(Exception):
    """The code does something that the reader can't follow, or that the blocks can't compute."""


@dataclass(frozen=True)
class Known:
    """`code` is made of the source's names and literals. No value of the config is ever in it."""

    value: Any = field(compare=False)
    code: str
    #: The layer whose number stands for `index` in the code, if that is in it.
    layer: int | None = field(default=None, compare=False)


def plain(thing: Any) -> Any:
    if isinstance(thing, (list, tuple)):
        return (tuple if isinstance(thing, tuple) else list)(map(plain, thing))
    if isinstance(thing, dict):
        return {key: plain(value) for key, value in thing.items()}
    return thing.value if isinstance(thing, Known) else thing


def code_of(thing: Any) -> str:
    if isinstance(thing, Known):
        return thing.code
    if isinstance(thing, (list, tuple)):
        items = "".join(f"{code_of(item)}, " for item in thing)
        return f"[{items}]" if isinstance(thing, list) else f"({items})"
    if isinstance(thing, dict):
        return "{" + ", ".join(f"{code_of(k)}: {code_of(v)}" for k, v in thing.items()) + "}"
    if thing is None or isinstance(thing, (str, int, float)):
        return ast.unparse(ast.Constant(thing))
    raise Unreadable("it mixes a setting with something that is none")


def derived(value: Any, template: str, *parts: Any) -> Any:
    """`value`, which the template's expression gives from the parts. A literal stays one."""
    known = [part for part in parts if isinstance(part, Known)]
    if not known:
        return value
    code = template.format(*(f"({code_of(part)})" for part in parts))
    layer = next((part.layer for part in known if part.layer is not None), None)
    return Known(value, ast.unparse(ast.parse(code, mode="eval")), layer)


def negated(test: Known) -> Known:
    tree = ast.parse(test.code, mode="eval").body
    if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
        return Known(not test.value, ast.unparse(tree.operand), test.layer)
    if isinstance(tree, ast.Compare) and type(tree.ops[0]) in _OPPOSITES:
        tree.ops[0] = _OPPOSITES[type(tree.ops[0])]()
        return Known(not test.value, ast.unparse(tree), test.layer)
    return operate(ast.Not, test)


def operate(op: Any, *operands: Any) -> Any:
    """One of Python's operators, on values that may be `Known`."""
    values, first = plain(operands), operands[0]
    if (
        op in (ast.Is, ast.IsNot)
        and isinstance(first, Known)
        and isinstance(ast.parse(first.code, mode="eval").body, ast.BinOp)
    ):
        return OPERATORS[op](*values)  # a sum or a product is None for no config
    if op is ast.Add and all(type(own) in (list, tuple) for own in operands):
        values = operands  # whose items keep their expressions
    sizes = [len(v) if isinstance(v, (str, list, tuple)) else v for v in values]
    whole = [abs(size) for size in sizes if isinstance(size, int)]
    repeats = op is ast.Mult and sizes != list(values)
    if (op is ast.Mod and isinstance(values[0], str)) or max(whole, default=0) > 1 << 64:
        raise Unreadable("it formats text, or computes with a vast number")
    if len(whole) == 2 and (
        (repeats and whole[0] * whole[1] > _LONGEST) or (op is ast.Pow and whole[1] > 64)
    ):
        raise Unreadable("it builds a vast value")
    hole = ast.Name("{}")
    if len(operands) == 1:
        form: ast.expr = ast.UnaryOp(op(), hole)
    elif issubclass(op, ast.cmpop):
        form = ast.Compare(hole, [op()], [hole])
    else:
        form = ast.BinOp(hole, op(), hole)
    return derived(OPERATORS[op](*values), ast.unparse(form), *operands)
