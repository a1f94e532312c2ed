"""What routes share. A route takes the original call, and then that call's arguments."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

log = logging.getLogger("tensorferry")


class Declined(Exception):
    """A route has changed nothing, and leaves the call to the original. It says why."""


class Handle:
    """What a route gives in place of an instance of the original class."""


def path_of(target: Any) -> str:
    """The originals take no other kind of path."""
    path = os.fspath(target) if isinstance(target, str | os.PathLike) else None
    if not isinstance(path, str):
        raise Declined(f"a {type(target).__name__} is not a path")
    return path


def existing_file(target: Any) -> str:
    """Its path, once the background saves to it have ended."""
    path = path_of(target)
    # Importing the queue would import torch. If nobody has, there are no such saves.
    if "tensorferry.torch" in sys.modules:
        from ..torch._background.queue import wait_for

        wait_for(path)
    if not os.path.isfile(path):
        raise Declined(f"{path} is not a regular file")
    return path


def local(path: str) -> str:
    if "://" in path or "::" in path:
        raise Declined("it is a URL")  # Which may hold a password, so is not for the log.
    return path
