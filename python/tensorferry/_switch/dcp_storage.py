"""The route by which torch.distributed.checkpoint finds its default storage."""

from __future__ import annotations

from typing import Any

from ..dcp import Reader, Writer
from .routes import Declined, local, path_of


def choose(original: Any, /, storage: Any, checkpoint_id: Any, reader: bool = False) -> Any:
    if storage or not checkpoint_id:
        raise Declined("the default storage was not asked for")
    path = local(path_of(checkpoint_id))
    return original(Reader(path) if reader else Writer(path), checkpoint_id, reader)
