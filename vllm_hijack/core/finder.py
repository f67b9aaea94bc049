"""The import finder that tells vllm_hijack when a module is about to run, and when it has run.

wrapt's post-import hooks can't do this job: one that raises is consumed, so that a second import
succeeds unpatched; none fires under `python -m`; and none can be taken back.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any, Protocol

    class Listener(Protocol):
        def watches(self, name: str) -> bool: ...
        def module_ran(self, name: str, namespace: dict[str, Any]) -> None: ...
        def script_code(self, name: str) -> CodeType | None: ...


#: Packages that vLLM pins and that no longer import by themselves. Programs import them too.
_BROKEN = ("outlines", "lmformatenforcer.integrations.transformers", "transformers")


class Finder:
    """Leaves finding to the other finders, and puts a `Loader` on the modules that matter."""

    def __init__(self) -> None:
        self.before_vllm: Callable[[], None] = lambda: None
        self.listener: Listener | None = None
        #: Gives what surrounds the running of a broken module.
        self.repair: Callable[[ModuleType], AbstractContextManager[Any]] | None = None
        #: Prefixes of the names of further broken modules.
        self.broken_within: tuple[str, ...] = ()
        self._finding: set[tuple[int, str]] = set()

    def arm(self, before_vllm: Callable[[], None]) -> None:
        """Call `before_vllm` before any module of vLLM runs. It may raise to stop the import."""
        self.before_vllm = before_vllm
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def disarm(self) -> None:
        self.before_vllm, self.listener = lambda: None, None
        # A package that was imported with a repair needs it for the rest of its modules.
        if self in sys.meta_path and not self.broken_within:
            sys.meta_path.remove(self)

    def is_broken(self, name: str) -> bool:
        return name in _BROKEN or name.startswith(self.broken_within)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Nothing starts here: libraries probe for vLLM with find_spec and never import it.
        key = (get_ident(), name)
        watched = self.listener and self.listener.watches(name)
        if not (_in_vllm(name) or self.is_broken(name) or watched) or key in self._finding:
            return None
        self._finding.add(key)  # another finder that delegates, as wrapt's does, calls back
        try:
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    if spec.loader is not None:
                        spec.loader = Loader(spec.loader, name, self)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._finding.discard(key)


class Loader:
    """The module's own loader, with a call before the module runs and one after."""

    def __init__(self, loader: Any, name: str, finder: Finder) -> None:
        self._loader, self._name, self._finder = loader, name, finder

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), attribute)

    def exec_module(self, module: ModuleType) -> None:
        if _in_vllm(self._name):
            self._finder.before_vllm()
        module.__loader__ = self._loader  # pkg_resources goes by the loader's type
        if self._finder.is_broken(self._name) and self._finder.repair:
            with self._finder.repair(module):
                self._loader.exec_module(module)
        else:
            self._loader.exec_module(module)
        if self._finder.listener:
            self._finder.listener.module_ran(self._name, vars(module))

    def get_code(self, name: str) -> CodeType | None:
        """What `python -m` runs: it asks for the code and never calls `exec_module`."""
        if _in_vllm(name):
            self._finder.before_vllm()
        listener = self._finder.listener
        return (listener and listener.script_code(name)) or self._loader.get_code(name)


def _in_vllm(name: str) -> bool:
    return name == "vllm" or name.startswith("vllm.")


FINDER = Finder()
