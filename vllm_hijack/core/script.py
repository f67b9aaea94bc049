"""Patch a module that runs with `python -m`, which has done its work by the time it returns."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CodeType

from vllm_hijack.core.source import Definition, bindings


def code_with_hook(definitions: Sequence[Definition]) -> CodeType:
    """Compile the targets' module with one more statement, which tells the finder to patch it.

    The statement goes before `if __name__ == "__main__"`, or else after the last target.
    """
    module, path = definitions[0].module, definitions[0].path
    tree = ast.parse(path.read_bytes(), str(path))
    names = {d.attributes[0] for d in definitions}
    defined = 1 + max(
        index
        for index, node in enumerate(tree.body)
        if any(next(bindings([node], name), None) for name in names)
    )
    guards = (i for i in range(defined, len(tree.body)) if _is_main_guard(tree.body[i]))
    hook = ast.parse(
        "__import__('vllm_hijack.core.finder', fromlist=['FINDER'])"
        f".FINDER.listener.module_ran({module!r}, globals())"
    )
    tree.body.insert(next(guards, defined), hook.body[0])
    return compile(tree, str(path), "exec", dont_inherit=True)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Constant) and part.value == "__main__" for part in ast.walk(node.test)
    )
