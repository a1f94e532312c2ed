"""Each library's way to save and to load, made to do the same work: durable, and all in memory."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

import tensorferry.dcp
import tensorferry.torch
from benchmarks.contenders import deepnvme
from benchmarks.harness import disk
from benchmarks.harness.buffers import MIB
from benchmarks.harness.state_dicts import State

Save = Callable[[State, Path], object]
# The second argument has the right shapes, for DCP, which loads in place.
Load = Callable[[Path, State], State]


@dataclass(frozen=True)
class Library:
    name: str
    save: Save
    load: Load


def _synced(save: Save) -> Save:
    def save_and_sync(state: State, path: Path) -> None:
        save(state, path)
        for each in (*(path.iterdir() if path.is_dir() else ()), path, path.parent):
            disk.fsync(each)

    return save_and_sync


@contextlib.contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _dcp_save(writer: Any, state: State, path: Path) -> None:
    with _single_process():
        dcp.save(state, storage_writer=writer(path))  # type: ignore[attr-defined]


def _dcp_load(reader: Any, path: Path, into: State) -> State:
    with _single_process():
        dcp.load(into, storage_reader=reader(path))  # type: ignore[attr-defined]
    return into


OURS = {
    "safetensors": Library(
        "tensorferry",
        tensorferry.torch.save_file,
        lambda path, _: tensorferry.torch.load_file(path),
    ),
    "torch": Library(
        "tensorferry", tensorferry.torch.save, lambda path, _: tensorferry.torch.load(path)
    ),
    "dcp": Library(
        "tensorferry",
        functools.partial(_dcp_save, tensorferry.dcp.Writer),
        functools.partial(_dcp_load, tensorferry.dcp.Reader),
    ),
}
STOCK = {
    "safetensors": Library(
        "safetensors",
        _synced(safetensors.torch.save_file),
        lambda path, _: safetensors.torch.load_file(path),
    ),
    "torch": Library("torch", _synced(torch.save), lambda path, _: torch.load(path)),
    "dcp": Library(
        "DCP",
        _synced(functools.partial(_dcp_save, FileSystemWriter)),
        functools.partial(_dcp_load, FileSystemReader),
    ),
}


def load_and_clone(path: Path, _: State) -> State:
    """safetensors gives views of the mapped file; these are owned."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def fastsafetensors_load(path: Path, _: State) -> State:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(str(path), device="cpu", nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


FAST_FILE_WRITER_SETTINGS = deepnvme.Settings(8 * MIB, 8, 1)
FAST_FILE_WRITER_BUFFER = 64 * MIB


def fast_file_writer() -> Save:
    """DeepSpeed's FastFileWriter, on DeepNVMe, with a double buffer."""
    handle, pinned = (
        deepnvme.handle(FAST_FILE_WRITER_SETTINGS),
        deepnvme.pinned(FAST_FILE_WRITER_BUFFER),
    )
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.io import fast_file_writer as module

    def save(state: State, path: Path) -> None:
        writer = module.FastFileWriter(str(path), module.FastFileWriterConfig(handle, pinned))
        writer.save(state)
        writer.close()

    return _synced(save)
