"""Acting on other packages' modules, whenever they are imported. Python's start-up runs this."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_actions: list[tuple[str, Callable[[], object]]] = []


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for name, action in list(_actions):
            if name == self._name:
                action()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if all(name != awaited for awaited, _ in _actions):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` when the module has run, and at once if it already has."""
    _actions.append((name, action))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if sys.modules.get(name) is not None:
        action()


def cancel(name: str, action: Callable[[], object]) -> None:
    _actions.remove((name, action))
    if not _actions and _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


def is_switched_on(variable: str, setting: str, modules: Sequence[str]) -> bool:
    """Whether a variable that is not off is on. If it is neither, these modules fail to import.

    The error waits for them because Python prints and ignores one at start-up.
    """

    def refuse() -> None:
        raise ValueError(f"{variable} must be 1 or 0, not {setting!r}")

    if setting.strip().lower() in ("1", "on", "yes", "true"):
        return True
    for name in modules:
        after_import(name, refuse)
    return False


def rebind(old: object, new: object) -> None:
    """Make every global name for `old`, in all modules but ours, a name for `new`."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), type(sys)) and name.partition(".")[0] != __package__:
            # Plain attribute access would set off lazy modules.
            namespace = type(sys).__getattribute__(module, "__dict__")
            for key in [key for key, value in namespace.copy().items() if value is old]:
                namespace[key] = new
