"""Modules in safetensors files, with tied weights saved once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..._compat.modules import may_customize_loading
from ..._disk.file import FileBacking
from ..._disk.storage import DiskStorage, Scratch
from ..._disk.tensor import DiskTensor, view_of, wrap
from ..._disk.view import View
from ..._formats.safetensors.header import Entry
from ..._formats.safetensors.loading import (
    STOCK_ERRORS,
    Files,
    check_backend,
    open_files,
    refuse_contents,
)
from ..._formats.safetensors.reader import SafetensorsReader
from ..._io.progress import expect, reporting
from ..._torch_memory import engine_reaches, is_on_disk
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .._tensors import CPU
from .dtypes import describe
from .loading import Device, Torch
from .saving import save_file
from .sharing import Footprint, overlapping, overwritten


def save_model(
    model: Module,
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
    *,
    atomic: bool | None = None,
    progress: Progress = None,
) -> None:
    """Save a module's state, leaving out each tensor whose memory another one covers.

    The metadata maps each name that was left out to the one that was kept.
    `force_contiguous` changes nothing, since tensors of any strides are saved by value.
    """
    state = model.state_dict()
    kept_for: dict[str, str] = {}
    for group in overlapping(state):
        kept: list[Footprint] = []
        for footprint in sorted(group, key=lambda e: (e.begin - e.end, not e.is_dense, e.name)):
            cover = next((each for each in kept if each.covers(footprint)), None)
            if cover:
                kept_for[footprint.name] = cover.name
            else:
                kept.append(footprint)
    tensors = {name: tensor for name, tensor in state.items() if name not in kept_for}
    notes = {**kept_for, **(metadata or {})} if kept_for else metadata
    save_file(tensors, filename, notes, atomic=atomic, progress=progress)


def load_model(
    model: Module,
    filename: AnyPath,
    strict: bool = True,
    device: Device = "cpu",
    *,
    check: bool = True,
    backend: str = "mmap",
    progress: Progress = None,
) -> tuple[set[str], list[str]]:
    """Load a file, index or folder into a module, and give the missing and unexpected names.

    Checksums are compared before the module is touched. With `strict`, a missing or an
    unexpected name raises RuntimeError. A name is unexpected, too, if its values are lost
    because the module ties it to one that has other values in the file.
    """
    check_backend(backend)
    framework = Torch(device)
    refuse_contents(filename)
    wait_for(filename)
    with STOCK_ERRORS, reporting(progress):
        with reporting(None):  # Which would expect each file to be read once.
            files = open_files(filename, check=check)
        try:
            missing, unexpected = _load_into(model, files, framework)
        finally:
            for reader, _ in files:
                reader.close()
        if strict and (missing or unexpected):
            raise RuntimeError(_mismatch(model, missing, unexpected))
    return missing, unexpected


def _load_into(model: Module, files: Files, framework: Torch) -> tuple[set[str], list[str]]:
    expect(lambda: _bytes_to_read(files))
    saved = _check(files)
    state = model.state_dict()
    groups = list(overlapping(state))
    covered = {
        footprint.name
        for group in groups
        for footprint in group
        if footprint.name not in saved
        and any(e.name in saved and e.covers(footprint) for e in group)
    }
    targets = _fillable_in_place(state, groups, saved) if _loads_plainly(model) else {}

    on_disk = next((each for each in state.values() if isinstance(each, DiskTensor)), None)

    loaded: dict[str, Tensor] = {}
    for reader, entries in files:
        fitting, others, left = [], [], []
        for entry in entries:
            target = targets.get(entry.name)
            dtype, shape = describe(entry, reader.path)
            if target is not None and (target.dtype, target.shape) == (dtype, tuple(shape)):
                fitting.append(entry)
                loaded[entry.name] = target
            elif isinstance(state.get(entry.name, on_disk), DiskTensor):
                left.append(entry)
            else:
                others.append(entry)
        names = [entry.name for entry in others]
        loaded.update(zip(names, framework.load(reader, others), strict=True))
        if on_disk is not None:
            loaded |= _left_in_file(reader, left, view_of(on_disk).storage.backing.scratch)
        reader.read(fitting, [targets[entry.name] for entry in fitting])

    # Copying a tensor on to itself costs nothing.
    absent, unexpected = model.load_state_dict(loaded, strict=False)
    missing = set(absent) - covered
    for group in groups:
        unexpected.extend(overwritten(group, state, loaded))
    return missing, unexpected


def _left_in_file(
    reader: SafetensorsReader, entries: list[Entry], scratch: Scratch
) -> dict[str, Tensor]:
    """For weights on disk, and names that a hook may map to them. They have been checked."""
    backing = FileBacking(reader.file_with((each.offset, each.size) for each in entries), scratch)
    tensors: dict[str, Tensor] = {}
    for entry in entries:
        storage = DiskStorage(backing, entry.offset, entry.size)
        tensors[entry.name] = wrap(View.over(storage, *describe(entry, reader.path), CPU))
    return tensors


def _bytes_to_read(files: Files) -> int:
    """A file with checksums is read twice."""
    return sum(each.file.size * (1 if each.checksums is None else 2) for each, _ in files)


def _check(files: Files) -> set[str]:
    """Refuse a damaged checkpoint while the module is still whole. Gives the tensors' names."""
    names: set[str] = set()
    for reader, entries in files:
        for entry in entries:
            describe(entry, reader.path)
            names.add(entry.name)
        if reader.checksums is not None:
            reader.check()
    return names


def _loads_plainly(model: Module) -> bool:
    """Whether no hook or override could want the old values, or send the new ones elsewhere."""
    return type(model).load_state_dict is Module.load_state_dict and not any(
        map(may_customize_loading, model.modules())
    )


def _fillable_in_place(
    state: Mapping[str, Any], groups: list[list[Footprint]], saved: set[str]
) -> dict[str, Tensor]:
    """The tensors whose memory exactly one of the saved ones is meant for."""
    targets = {}
    for group in groups:
        wanted = [footprint for footprint in group if footprint.name in saved]
        if len(wanted) == 1 and wanted[0].is_dense:
            target = state[wanted[0].name]
            if engine_reaches(target.device) and not is_on_disk(target):
                targets[wanted[0].name] = target
    return targets


def _mismatch(model: Module, missing: set[str], unexpected: list[str]) -> str:
    lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
    for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
        if names:
            listed = ", ".join(f'"{name}"' for name in sorted(names))
            lines.append(f"    {kind} key(s) in state_dict: {listed}")
    return "\n".join(lines)
