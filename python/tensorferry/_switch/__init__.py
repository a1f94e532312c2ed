"""The switch: other libraries' file calls go through us.

Every Python process under the switch imports this, so all else waits until it is needed.
"""

from __future__ import annotations

import os

from .._compat.entry_points import ENTRY_POINTS, HOLDERS
from .._imports import after_import, cancel

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from collections.abc import Callable

SWITCH = "TENSORFERRY"

# Each module that is waited for, and what is done to it. Empty while the switch is off.
_hooks: list[tuple[str, Callable[[], None]]] = []


def install() -> None:
    """Serve the file calls of torch, safetensors, Lightning and DeepSpeed from now on.

    It holds here and in processes started later, and imports none of those libraries.
    Calling it again does nothing.
    """
    os.environ[SWITCH] = "1"
    if not _hooks:
        _hooks.extend(map(_hook, [*ENTRY_POINTS, *HOLDERS, "deepspeed"]))
        for hook in _hooks:
            after_import(*hook)


def uninstall() -> None:
    """Give the libraries their own calls back. An imported DeepSpeed keeps our ops."""
    os.environ.pop(SWITCH, None)
    if _hooks:
        from .patches import restore

        while _hooks:
            cancel(*_hooks.pop())
        restore()


def _hook(module: str) -> tuple[str, Callable[[], None]]:
    def take_over() -> None:
        from . import patches

        patches.take_over(module)

    return module, take_over
