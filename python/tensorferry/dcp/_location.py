"""The folder that a checkpoint's id names."""

from __future__ import annotations

import os
from pathlib import Path

from .._types import AnyPath


def local_folder(checkpoint_id: AnyPath) -> Path:
    """Absolute, since a save in the background may outlast the working directory."""
    text = os.fsdecode(checkpoint_id)
    if "://" in text:
        raise ValueError(f"{text} is a URL; tensorferry.dcp needs a mounted file system")
    return Path(text).absolute()
