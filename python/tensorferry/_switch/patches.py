"""Putting stand-ins in the place of other libraries' calls, and taking them away."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .._compat.entry_points import COMPILER, ENTRY_POINTS, HOLDERS, ORIGINALS
from .._errors import ChecksumError, readvised
from .._imports import rebind
from .routes import Declined, Handle, log

_PATH_PARAMETERS = ("f", "filename", "filepath", "path_or_url", "checkpoint_id", "output_dir")
_signature = functools.cache(inspect.signature)
_patches: dict[str, _Patch] = {}
_warned: set[str] = set()


class _Patch:
    """It outlives `uninstall`, as the stand-in may, in places that we can't reach."""

    def __init__(self, label: str, original: Any, route: str, owner: type | None) -> None:
        """`owner` is its class, if it is a method."""
        self.label, self.original, self._route = label, original, route
        self._owner, self.is_on = owner, False
        make = _class_like if isinstance(original, type) else _function_like
        self.stand_in = make(original, self._call)

    def replace(self, old: Any, new: Any) -> None:
        name = self.label.rpartition(".")[2]
        if self._owner is None:
            rebind(old, new)
        elif getattr(self._owner, name, None) is old:
            setattr(self._owner, name, new)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if COMPILER not in sys.modules:
            return self._choose(args, kwargs)
        from .._compat.compiler import never_compiled

        return never_compiled(_Patch._choose)(self, args, kwargs)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_on:
            try:
                return self._serve(args, kwargs)
            except Declined as reason:
                log.debug("left %s to the original: %s", self.label, str(reason))
        return self.original(*args, **kwargs)

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route = self._find_route()
        try:
            given = _signature(route).bind(self.original, *args, **kwargs).arguments
        except TypeError as error:
            raise Declined(error) from None
        try:
            result = route(self.original, *args, **kwargs)
        except ChecksumError as error:
            raise readvised(error) from None
        log.debug("served %s: %s", self.label, _subject(given))
        return result

    def _find_route(self) -> Any:
        module, _, name = self._route.partition(".")
        try:
            return getattr(import_module(f"{__package__}.{module}"), name)
        except ImportError as error:
            if (error.name or "").partition(".")[0] != "torch":  # Then the fault is ours.
                raise
            _warn_of_layout("torch", str(error))
            raise Declined(error) from None


def _subject(arguments: dict[str, Any]) -> object:
    """What a call works on, for the log."""
    paths = filter(None, map(arguments.get, _PATH_PARAMETERS))
    return next(paths, None) or getattr(arguments.get("storage"), "path", "bytes")


def _function_like(original: Any, call: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return stand_in


def _class_like(original: type, call: Callable[..., Any]) -> Any:
    """A class, since programs use the name in annotations and in isinstance."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (original, Handle))

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    members = {"__doc__": original.__doc__, "__signature__": inspect.signature(original)}
    return StandIn(original.__name__, (), members | {"__module__": original.__module__})


def take_over(module: str) -> None:
    """Serve the calls of a module that has been imported."""
    if module == "deepspeed":
        _take_over_deepspeed()
        return
    if module in HOLDERS:
        if HOLDERS[module] not in sys.modules:
            _warn_of_layout(module, f"there is no {HOLDERS[module]}")
        return
    for name, (route, parameters) in ENTRY_POINTS[module].items():
        label = f"{module.removesuffix('.serialization')}.{name}"
        *classes, name = name.split(".")
        owner = getattr(sys.modules[module], classes[0], None) if classes else None
        found = getattr(owner if classes else sys.modules[module], name, None)
        patch = _patches.get(label)
        if patch is None or found not in (patch.original, patch.stand_in):
            if not _starts_with(found, parameters):
                _warn_of_layout(module, f"{label} is missing or takes other arguments")
                continue
            if patch:
                patch.is_on = False
            patch = _patches[label] = _Patch(label, found, route, owner)
        patch.is_on = True
        ORIGINALS.setdefault(label, patch.original)
        patch.replace(patch.original, patch.stand_in)


def restore() -> None:
    for patch in _patches.values():
        patch.is_on = False
        patch.replace(patch.stand_in, patch.original)


def is_stand_in(function: object) -> bool:
    return any(patch.stand_in is function for patch in _patches.values())


def _starts_with(function: Any, parameters: tuple[str, ...]) -> bool:
    try:
        return tuple(inspect.signature(function).parameters)[: len(parameters)] == parameters
    except (TypeError, ValueError):
        return False


def _take_over_deepspeed() -> None:
    from ..deepspeed._builders import SWITCH, install

    if os.environ.get(SWITCH):  # Its own variable decides, either way.
        return
    try:
        install()
    except RuntimeError as error:
        _warn_of_layout("deepspeed", str(error.__cause__ or error))
    else:
        del os.environ[SWITCH]  # Other processes follow ours, which `uninstall` takes away.


def _warn_of_layout(module: str, problem: str) -> None:
    package = module.partition(".")[0]
    if package not in _warned:
        _warned.add(package)
        warnings.warn(
            f"tensorferry does not know the layout of this version of {package}, and leaves that "
            f"part to {package}'s own code: {problem}",
            RuntimeWarning,
            stacklevel=2,
        )
