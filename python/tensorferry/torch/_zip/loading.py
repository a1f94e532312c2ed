"""Feeding torch's own unpickling with storages that are read ahead and checked."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.serialization import default_restore_location

from ..._compat.serialization import CAN_UNPICKLE, only_wraps_storages, unpickle
from ..._errors import FormatError, also
from ..._formats.kinds import Kind, wrong_kind
from ..._formats.zip import outline as zip_outline
from ..._formats.zip.reader import Archive, Extent, Record
from ..._formats.zip.verify import check_records
from ..._io.batch import in_groups, new_checksums, read_checksummed
from ..._io.memory import SMALLEST_LARGE
from ..._io.window import Window
from ..._native import File
from ..._torch_memory import engine_reaches
from .._tensors import CPU, empty_bytes
from .mapped import map_optimizer_state

# Within one turn of the engine's, so that batches arrive in the order that the pickle needs them.
_BATCH_BYTES = 24 << 20
_BATCH_RECORDS = 1024
_BATCHES_AHEAD = 4
# If the storages stay there, batches are more and larger: the memory of each ends in small pages.
_SCALE_IN_PLACE = 4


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
            return reader.unpickle_ahead(map_location, options)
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


class _Batch:
    """Records that are read in one request, each with its local header."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.has_started = self.has_arrived = False
        self.headers: list[bytearray] = []
        self.tensors: list[Tensor] = []
        self.checksums: array[int] = new_checksums(2 * len(records))

    def allocate(self, device: torch.device) -> None:
        ranges = [(record.likely_offset, record.size) for record in self.records]
        self.tensors = empty_bytes(ranges, device)
        self.headers = [bytearray(record.header_size) for record in self.records]

    def start(self, file: File, window: Window) -> None:
        offsets = [record.likely_offset for record in self.records]
        offsets += [record.header_offset for record in self.records]
        is_checked = any(record.crc for record in self.records)
        memory: list[Any] = [*self.tensors, *self.headers]
        read = file._read_new(memory, offsets, self.checksums if is_checked else None)
        window.add([read], then=[self._arrive])
        self.has_started = True

    def _arrive(self) -> None:
        self.has_arrived = True


class _Reader:
    """What torch's loader needs of a torch._C.PyTorchFileReader."""

    def __init__(self, archive: Archive, map_location: Any) -> None:
        self._archive = archive
        self._pickled = bytes(archive.read("data.pkl"))
        self._mapped = map_optimizer_state(archive, self._pickled, map_location)
        self._device_of = _device_chooser(self._pickled, map_location, archive.extent.label)
        scale = _SCALE_IN_PLACE if _stays_in_place(map_location) else 1
        self._batches = [_Batch(records) for records in self._group(scale * _BATCH_BYTES)]
        self._window = Window()
        self._ahead = _BATCHES_AHEAD * scale
        self._places = {
            record.name: (number, index)
            for number, batch in enumerate(self._batches)
            for index, record in enumerate(batch.records)
        }
        copied = sum(each.size for each in archive.records.values() if each.size < SMALLEST_LARGE)
        self.can_run_ahead = (
            scale > 1 and copied <= _BATCH_BYTES and only_wraps_storages(self._pickled)
        )
        self._is_running_ahead = False
        # What torch was given before its bytes came, each with its place in the batches.
        self._unfilled: deque[tuple[Record, tuple[int, int], Tensor]] = deque()

    def unpickle_ahead(self, map_location: Any, options: dict[str, Any]) -> Any:
        """Unpickle before the bytes come. After each batch, it would hold up the next."""

        def restore(storage: UntypedStorage, saved_on: str) -> Any:
            location = saved_on if map_location is None else "cpu"
            restored = default_restore_location(storage, location)  # type: ignore[no-untyped-call]
            if restored is storage or not self._is_running_ahead:
                return restored
            self._catch_up()  # A registered deserializer has copied it, too soon.
            return restore(storage, saved_on)

        self._is_running_ahead = True
        loaded = unpickle(self, restore, None, options)
        self._catch_up()
        return loaded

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
        archive, record = self._archive, self._archive.record(name)
        if not 0 <= size <= record.size:
            raise archive.extent.damaged(f"record {name!r} has {record.size} bytes, not {size}")
        if self._is_running_ahead and name in self._places and size == record.size:
            return self._take_unfilled(record)
        if name in self._mapped:
            tensor, crc = self._mapped.pop(name)
        elif name in self._places:
            tensor, crc = self._take(record, *self._places.pop(name))
        else:  # It was asked for before.
            (tensor,) = empty_bytes([(0, record.size)], CPU)
            crc = self._read_now(record, tensor)
        self._check(record, crc)
        return tensor if size == record.size else tensor[:size].clone()

    def _check(self, record: Record, crc: int) -> None:
        if not record.matches(crc):
            key = record.name.removeprefix("data/")
            raise self._archive.mismatch(record, zip_outline.tensor_names(self._pickled, key))

    def _take_unfilled(self, record: Record) -> Tensor:
        number, index = place = self._places.pop(record.name)
        oldest = max(0, number - self._ahead)
        while self._unfilled and self._unfilled[0][1][0] < oldest:
            self._fill_oldest()
        if not self._batches[number].has_started:
            self._read_ahead(oldest)
        tensor = self._batches[number].tensors[index]
        if record.size < SMALLEST_LARGE:  # A wrong shape makes torch reallocate such a storage.
            tensor = torch.empty_like(tensor)
        self._unfilled.append((record, place, tensor))
        return tensor

    def _fill_oldest(self) -> None:
        record, place, given = self._unfilled.popleft()
        tensor, crc = self._take(record, *place)
        self._check(record, crc)
        if given is not tensor:
            given.copy_(tensor)

    def _catch_up(self) -> None:
        self._is_running_ahead = False
        while self._unfilled:
            self._fill_oldest()

    def _read_ahead(self, number: int) -> None:
        """Not before the first storage is wanted: torch's own small reads would queue behind it."""
        due = [b for b in self._batches[number : number + self._ahead + 1] if not b.has_started]
        # All the memory first: mapping any waits for the workers that are faulting pages in.
        for batch in due:
            batch.allocate(self._device_of(batch.records[0]))
        for batch in due:
            batch.start(self._archive.extent.file, self._window)

    def stop(self) -> None:
        """torch's loader keeps its reader in a cycle, so let go of the memory now."""
        self._window.cancel()
        self._batches.clear()
        self._mapped.clear()
        self._unfilled.clear()

    def _take(self, record: Record, number: int, index: int) -> tuple[Tensor, int]:
        batch = self._batches[number]
        if not batch.has_arrived:
            self._read_ahead(number)
        while not batch.has_arrived:
            self._window.retire()
        tensor, batch.tensors[index] = batch.tensors[index], _TAKEN
        if self._archive.data_offset(record, batch.headers[index]) != record.likely_offset:
            return tensor, self._read_now(record, tensor)
        return tensor, batch.checksums[index]

    def _read_now(self, record: Record, into: Tensor) -> int:
        offset = self._archive.data_offset(record)
        return read_checksummed(self._archive.extent.file, [(into, offset)])[0]

    def _group(self, most_bytes: int) -> Iterator[list[Record]]:
        """Keys are numbers that count up in the order that the pickle needs them."""
        wanted = [each for each in self._archive.records.values() if each.name.startswith("data/")]
        wanted = [each for each in wanted if each.name not in self._mapped]
        wanted.sort(key=lambda record: (len(record.name), record.name))
        for _, records in groupby(wanted, self._device_of):
            yield from in_groups(records, lambda each: each.size, most_bytes, _BATCH_RECORDS)


_TAKEN = torch.empty(0, device=CPU)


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
