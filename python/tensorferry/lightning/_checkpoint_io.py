"""Lightning's checkpoints, through `save`, `async_save` and `load`."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning import Trainer
from lightning.fabric.plugins import TorchCheckpointIO

from ..torch import async_save, load, save
from ..torch._zip.mapped import mapping_optimizer_state

_BEFORE_REQUEUE = "hpc_ckpt_"  # Under SLURM, Lightning gives up the node right after saving it.


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Saves atomically, durably and with checksums. Pass it in `plugins`.

    With `background`, training goes on while a snapshot is written. A save that fails then raises
    from a later call, at the latest as `fit` ends. URLs are left to Lightning's own code.
    """

    def __init__(self, *, background: bool = False) -> None:
        super().__init__()
        self._background = background
        self._saving: Future[None] | None = None
        self._superseded: list[str] = []  # To be removed once that save has succeeded.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        self.wait()
        local = _local(path)
        # Lightning replaces a link, such as last.ckpt. `save` would destroy what it leads to.
        if local is None or storage_options is not None or os.path.islink(local):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        os.makedirs(os.path.dirname(local), exist_ok=True)
        is_last = os.path.basename(local).startswith(_BEFORE_REQUEUE) or _is_from_idle_trainer()
        if self._background and not is_last:
            self._saving = async_save(checkpoint, local)
        else:
            save(checkpoint, local)

    def load_checkpoint(
        self,
        path: str | Path,
        map_location: Callable[..., Any] | None = _on_cpu,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        self.wait()
        if (local := _local(path)) is None:
            checkpoint: dict[str, Any] = super().load_checkpoint(path, map_location, weights_only)
        else:
            with mapping_optimizer_state():
                checkpoint = load(local, map_location, weights_only=weights_only)
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        """Lightning removes the old one as soon as it has asked for the new one to be saved."""
        if self._saving is not None and not self._saving.done() and (local := _local(path)):
            self._superseded.append(local)
        else:
            self.wait()
            super().remove_checkpoint(path)

    def wait(self) -> None:
        """Return once the last checkpoint is on disk, or raise the error that its save met."""
        if self._saving is None:
            return
        failure = self._saving.exception()
        superseded, self._saving, self._superseded = self._superseded, None, []
        if failure is not None:
            raise failure
        for path in superseded:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        self.wait()

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn their ranks pickle it. A save under way stays with this one."""
        return vars(self) | {"_saving": None, "_superseded": []}


def _is_from_idle_trainer() -> bool:
    """No teardown follows such a save to report its failure, and a plug-in is not told of it."""
    return any(
        frame.f_locals["self"].state.status != "running"
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code is Trainer.save_checkpoint.__code__
    )


def _local(path: str | Path) -> str | None:
    """The absolute path that Lightning takes it for, or None if it is elsewhere."""
    if "://" in str(path) and not str(path).startswith(("file://", "local://")):
        return None
    file_system, name = url_to_fs(str(path))
    return name if isinstance(file_system, LocalFileSystem) else None
