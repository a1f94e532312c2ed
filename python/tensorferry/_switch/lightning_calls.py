"""The routes of Lightning's checkpoints, which reach torch only as file objects."""

from __future__ import annotations

import os
from typing import Any

from ..torch import _zip
from . import torch_calls
from .routes import Declined, local, path_of


def save(original: Any, /, checkpoint: object, filepath: Any) -> None:
    path = _expanded(filepath)
    if os.path.islink(path):  # Such as last.ckpt. Following it would destroy another checkpoint.
        raise Declined(f"{path} is a link")
    _zip.save(checkpoint, path)


def load(
    original: Any, /, path_or_url: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    path = _expanded(path_or_url)
    return torch_calls.load(original, path, map_location, weights_only=weights_only, mmap=False)


def _expanded(target: Any) -> str:
    """As fsspec reads it."""
    path = local(path_of(target))
    if path.startswith(("file:", "local:")):
        raise Declined("it is a URL")
    return os.path.expanduser(path)
