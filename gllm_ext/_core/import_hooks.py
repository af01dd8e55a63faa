"""Runs code when another package is imported, so that importing ours stays quick."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, extend: Callable[[], object]) -> None:
    """Calls `extend` now if that module is loaded, and otherwise just after it has been."""

    def call() -> None:
        try:
            extend()
        except (ImportError, AttributeError) as error:  # A version that we do not know must work for everything else.
            warnings.warn(f"gllm_ext cannot extend this version of {name.partition('.')[0]}: {error}", stacklevel=1)

    if name in sys.modules:
        call()
    else:
        sys.meta_path.insert(0, _Finder(name, call))


class _Finder:
    def __init__(self, name: str, call: Callable[[], None]) -> None:
        self._name, self._call = name, call

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader, self._call)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, call: Callable[[], None]) -> None:
        self._loader, self._call = loader, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._call()
