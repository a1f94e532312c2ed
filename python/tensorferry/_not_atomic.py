"""The warning for a save that has to be written in place."""

from __future__ import annotations

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep
_SWITCH = os.path.join(_PACKAGE, "_switch", "")
_warned: dict[tuple[str, str], object] = {}


def users_level() -> int:
    """The `stacklevel` that makes the caller's warning point outside this package."""
    level, frame = 0, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level


def _level_of_switched_call() -> int | None:
    """The `stacklevel` of the call that the switch is serving, if it is."""
    found, level, frame = None, 2, sys._getframe()
    while frame.f_back:  # Importing traceback would slow the package's own import.
        frame = frame.f_back
        if frame.f_code.co_filename.startswith(_SWITCH):
            found = level
        level += 1
    return found


def warn_once(path: str | bytes, obstacle: str, is_mount_wide: bool, may_raise: bool) -> None:
    """Once for each mount or, if the obstacle is not the mount's, for each folder."""
    name = os.fsdecode(path)
    place = os.path.dirname(os.path.abspath(name))
    if is_mount_wide:
        place = os.path.realpath(place)
        while not os.path.ismount(place) and place != os.sep:
            place = os.path.dirname(place)
    mine = object()
    if _warned.setdefault((place, obstacle), mine) is not mine:
        return
    level = _level_of_switched_call()  # Such a call takes no `atomic`.
    advice = (
        "" if level else ". Pass atomic=False to accept that, or atomic=True to refuse such saves"
    )
    try:
        warnings.warn(
            f"{name!r} is written in place, not atomically, because {obstacle}. A save that is "
            f"cut short there leaves a damaged file{advice}",
            RuntimeWarning,
            stacklevel=level or users_level(),
        )
    except RuntimeWarning:
        if may_raise:
            raise
        del _warned[place, obstacle]  # The old file is gone, so the save has to end first.
