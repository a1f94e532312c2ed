"""Feeding torch's own unpickling with storages that are read ahead and checked."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.serialization import CAN_UNPICKLE, unpickle
from ..._errors import FormatError, also
from ..._formats.kinds import Kind, wrong_kind
from ..._formats.zip import outline as zip_outline
from ..._formats.zip.reader import Archive, Extent, Record
from ..._formats.zip.verify import check_records
from ..._native import File
from ..._torch_memory import engine_reaches
from .._tensors import CPU, empty_bytes
from .batches import Batches, read_now
from .mapped import map_optimizer_state
from .run_ahead import RunAhead, can_run_ahead


def open_archive(file: File, path: str, kind: Kind, check: bool) -> Archive | None:
    """The file's archive, or None for a checkpoint that only torch itself can read."""
    if kind in (Kind.PICKLE, Kind.TAR):
        return None
    if kind is not Kind.ZIP:
        # torch takes it for a pickle, which ends too soon or makes no sense.
        error = also(wrong_kind(path, kind, "a torch checkpoint"), "pickle.UnpicklingError")
        raise also(error, "builtins.EOFError") if kind is Kind.EMPTY else error
    archive = Archive(Extent(file, path, 0, file.size), check=check)
    if "constants.pkl" in archive.records:  # TorchScript
        return None
    archive.record("data.pkl")
    if CAN_UNPICKLE and is_plain(archive):
        return archive
    if check:
        check_records(archive)  # torch would not.
    return None


def is_plain(archive: Archive) -> bool:
    """Whether its records hold storages exactly as memory does."""
    if archive.is_compressed:
        return False
    if "byteorder" in archive.records:
        return archive.read("byteorder") == memoryview(sys.byteorder.encode())
    assumed = torch.serialization.get_default_load_endianness()
    return sys.byteorder == "little" and assumed is not torch.serialization.LoadEndianness.BIG


def use_weights_only(asked: bool | None, pickle_module: Any) -> bool:
    """Decide as torch.load does."""
    always, by_default_not = (
        os.getenv(f"TORCH_FORCE_{name}_LOAD", "").lower() in ("1", "y", "yes", "true")
        for name in ("WEIGHTS_ONLY", "NO_WEIGHTS_ONLY")
    )
    if always and by_default_not:
        raise RuntimeError(
            "TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD are both set"
        )
    if asked is None and by_default_not:
        warnings.warn("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD turns weights_only off", stacklevel=3)
        return False
    chosen = always or (pickle_module is None if asked is None else bool(asked))
    if chosen and pickle_module is not None:
        raise RuntimeError("weights_only cannot be enforced with a pickle_module")
    return chosen


def load_archive(
    archive: Archive, map_location: Any, pickle_module: Any, pickle_load_args: dict[str, Any]
) -> Any:
    """Load a plain archive. With no pickle_module, only weights are allowed."""
    options = {"encoding": "utf-8", **pickle_load_args}
    reader = _Reader(archive, map_location)
    try:
        if pickle_module is None and reader.can_run_ahead:
            return reader.run_ahead.unpickle(reader, map_location, options)
        return unpickle(reader, map_location, pickle_module, options)
    except pickle.UnpicklingError as error:
        if pickle_module is not None:
            raise
        raise pickle.UnpicklingError(
            f"Weights only load failed for {archive.extent.label}. If you trust the file to run "
            f"any code, pass weights_only=False.\n{error}"
        ) from None
    finally:
        reader.stop()


class _Reader:
    """What torch's loader needs of a torch._C.PyTorchFileReader."""

    def __init__(self, archive: Archive, map_location: Any) -> None:
        self._archive = archive
        self._pickled = bytes(archive.read("data.pkl"))
        self._mapped = map_optimizer_state(archive, self._pickled, map_location)
        self._check = partial(_check, archive, self._pickled)
        device_of = _device_chooser(self._pickled, map_location, archive.extent.label)
        stays_in_place = _stays_in_place(map_location)
        wanted = [each for each in archive.records.values() if each.name.startswith("data/")]
        wanted = [each for each in wanted if each.name not in self._mapped]
        self._batches = Batches(archive, wanted, device_of, stays_in_place)
        self.can_run_ahead = stays_in_place and can_run_ahead(archive, self._pickled)
        self.run_ahead = RunAhead(self._batches, self._check)

    def has_record(self, name: str) -> bool:
        # With that one, torch may work out offsets, by asking for more than this class has.
        return name != ".format_version" and name in self._archive.records

    def get_record(self, name: str) -> bytes:
        return self._pickled if name == "data.pkl" else bytes(self._archive.read(name))

    def get_record_offset(self, name: str) -> int:
        return self._archive.data_offset(self._archive.record(name))

    def serialization_id(self) -> str:
        return ""

    def get_storage_from_record(self, name: str, size: int, _kind: object) -> Tensor:
        archive, record, places = self._archive, self._archive.record(name), self._batches.places
        if not 0 <= size <= record.size:
            raise archive.extent.damaged(f"record {name!r} has {record.size} bytes, not {size}")
        if self.run_ahead.is_on and name in places and size == record.size:
            return self.run_ahead.take_unfilled(record)
        if name in self._mapped:
            tensor, crc = self._mapped.pop(name)
        elif name in places:
            tensor, crc = self._batches.take(record, places.pop(name))
        else:  # It was asked for before.
            (tensor,) = empty_bytes([(0, record.size)], CPU)
            crc = read_now(archive, record, tensor)
        self._check(record, crc)
        return tensor if size == record.size else tensor[:size].clone()

    def stop(self) -> None:
        """torch's loader keeps its reader in a cycle, so let go of the memory now."""
        self._batches.stop()
        self._mapped.clear()
        self.run_ahead.stop()


def _check(archive: Archive, pickled: bytes, record: Record, crc: int) -> None:
    if not record.matches(crc):
        key = record.name.removeprefix("data/")
        raise archive.mismatch(record, zip_outline.tensor_names(pickled, key))


def _stays_in_place(map_location: Any) -> bool:
    """If not, torch may be moving each storage out of host memory, which can't hold them all."""
    if map_location is None:
        return hasattr(torch, "accelerator") and not torch.accelerator.is_available()
    return str(map_location) == "cpu"


def _device_chooser(
    pickled: bytes, map_location: Any, label: str
) -> Callable[[Record], torch.device]:
    """Where to read each record, so that torch finds it in place. It moves any that are not."""
    if callable(map_location) or not torch.cuda.is_available():
        return lambda record: CPU
    if map_location is not None and not isinstance(map_location, dict):
        device = _usable(str(map_location))
        return lambda record: device

    renames = map_location or {}
    devices = {}
    if renames or b"cuda" in pickled:
        try:
            found = list(zip_outline.storages(zip_outline.outline(pickled, label)))
        except FormatError:  # Another pickle_module may still make sense of it.
            found = []
        devices = {f"data/{key}": _usable(str(renames.get(tag, tag))) for key, tag, _ in found}
    return lambda record: devices.get(record.name, CPU)


def _usable(location: str) -> torch.device:
    """The CUDA device that a location names, if there is one. Otherwise the CPU."""
    kind, _, number = location.partition(":")
    if kind != "cuda" or not engine_reaches(torch.device(kind)):
        return CPU
    index = int(number) if number.isdecimal() else torch.cuda.current_device()
    return torch.device("cuda", index) if index < torch.cuda.device_count() else CPU
