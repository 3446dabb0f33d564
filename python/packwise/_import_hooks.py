"""Runs a callback once a module has been imported, so that packwise never imports a library only to patch it.

A callback waits while one of packwise's own modules is being imported, because it may import that module itself.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[], object]

_waiting: dict[str, list[Callback]] = defaultdict(list)
_executing: set[str] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own_imports = 0
        self.due: list[Callback] = []


_thread = _Thread()


def watch(name: str) -> None:
    """Follow a module's import, for a callback that may be given only while that is under way."""
    _waiting.setdefault(name, [])


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules and name not in _executing:
        _thread.due.append(callback)
        _run_due()
    else:
        _waiting[name].append(callback)


def _run_due() -> None:
    while _thread.due and not _thread.own_imports:
        _thread.due.pop(0)()


class _NotifyingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name, spec = module.__name__, module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        is_own = _is_own(name)
        _thread.own_imports += is_own
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
            _thread.own_imports -= is_own
        _thread.due += _waiting.pop(name, [])
        _run_due()


def _is_own(name: str) -> bool:
    return name.startswith("packwise._")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting and not _is_own(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


sys.meta_path.insert(0, _Finder())
