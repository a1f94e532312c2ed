"""Loading the tensors of a file, of an index's shards, or of the model in a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from ..._errors import SAFETENSOR_ERROR, LoadErrors, also
from ..._io.progress import expect, reporting
from ..._types import AnyPath
from .framework import Array, Framework
from .header import Entry
from .reader import KeptReader, SafetensorsReader, by_offset, name_of, offset_of
from .shards import open_each

STOCK_ERRORS = LoadErrors(SAFETENSOR_ERROR)

# Each file, and the tensors to take from it.
Files = list[tuple[SafetensorsReader, list[Entry]]]


def check_backend(backend: str) -> None:
    """The stock library's choice of how to read. The engine reads for both."""
    if backend not in ("mmap", "pread"):
        raise stock_error(ValueError(f"backend must be 'mmap' or 'pread', not {backend!r}"))


def stock_error(error: Exception) -> BaseException:
    return also(error, SAFETENSOR_ERROR)


def refuse_contents(path: object) -> None:
    """Bytes may be a path, but not with a NUL, which every checkpoint has."""
    if isinstance(path, bytearray | memoryview) or (isinstance(path, bytes) and 0 in path):
        problem = ValueError(
            "expected a path, not a file's contents. For safetensors in memory, call "
            "safetensors.torch.load(data); for what torch.save wrote, load(io.BytesIO(data))"
        )
        raise also(problem, "builtins.TypeError")


def open_files(path: AnyPath, *, check: bool, cached: bool = False) -> Files:
    """Every header is read first, so that a bad one is found before any long read."""
    readers: list[SafetensorsReader] = []

    def keep_open(each: AnyPath) -> nullcontext[SafetensorsReader]:
        readers.append(KeptReader(each, check, cached))
        return nullcontext(readers[-1])

    try:
        return list(open_each(path, keep_open))
    except BaseException:
        for reader in readers:
            reader.close()
        raise


def load_all(
    path: AnyPath,
    framework: Framework[Array],
    *,
    keys: Iterable[str] | None = None,
    mmap: bool = False,
    check: bool = True,
) -> dict[str, Array]:
    with STOCK_ERRORS:
        if keys is None:
            files = open_files(path, check=check, cached=mmap)
        else:
            with reporting(None):  # Which would expect whole files.
                files = open_files(path, check=check, cached=mmap)
        try:
            if keys is None:
                return load_files(files, framework, mmap=mmap)
            names = dict.fromkeys([keys] if isinstance(keys, str) else keys)
            arrays = load_files(_choose(files, names, path), framework, mmap=mmap)
            return {name: arrays[name] for name in names}
        finally:
            for reader, _ in files:
                reader.close()


def missing_tensor(path: object, name: object) -> BaseException:
    return stock_error(KeyError(f"{path!s} has no tensor {name!r}"))


def _choose(files: Files, names: dict[str, None], path: AnyPath) -> Files:
    chosen = [(reader, [e for e in entries if e.name in names]) for reader, entries in files]
    sizes = {entry.name: entry.size for _, entries in chosen for entry in entries}
    for name in names:
        if name not in sizes:
            raise missing_tensor(path, name)
    expect(lambda: sum(sizes.values()))
    return chosen


def load_files(files: Files, framework: Framework[Array], *, mmap: bool) -> dict[str, Array]:
    load = partial(_map, framework) if mmap and framework.is_on_host else framework.load
    arrays: dict[str, Array] = {}
    for reader, entries in files:
        ordered = sorted(entries, key=offset_of)
        if ordered != entries:
            arrays.update(dict.fromkeys(map(name_of, entries)))
        arrays.update(zip(map(name_of, ordered), load(reader, ordered), strict=True))
    return arrays


def load_split(
    entries: Sequence[Entry],
    is_special: Callable[[Entry], bool],
    load_special: Callable[[list[Entry]], list[Array]],
    load_others: Callable[[list[Entry]], list[Array]],
) -> list[Array]:
    """An array for each entry, in order, from one loader or the other."""
    flags = list(map(is_special, entries))
    special = [entry for entry, flag in zip(entries, flags, strict=True) if flag]
    others = [entry for entry, flag in zip(entries, flags, strict=True) if not flag]
    loaded = (
        iter(load_others(others) if others else ()),
        iter(load_special(special) if special else ()),
    )
    return [next(loaded[flag]) for flag in flags]


def _map(
    framework: Framework[Array], reader: SafetensorsReader, entries: Sequence[Entry]
) -> list[Array]:
    """Views of the file, except for tensors that are cast or lie out of alignment."""
    measures = {entry.name: framework.measure(entry, reader.path) for entry in entries}

    def is_mappable(entry: Entry) -> bool:
        item_size = measures[entry.name][0]
        return entry.size > 0 and entry.offset % item_size == 0 and not framework.casts(entry)

    def map_all(chosen: list[Entry]) -> list[Array]:
        if reader.checksums is not None:
            reader.check(chosen)  # By reading, since a fault that fails is a SIGBUS.
        file = reader.file_with(map(by_offset, chosen))
        end = chosen[-1].offset + chosen[-1].size
        if file.size < end:
            raise EOFError(f"{reader.path}: the file has been cut short, to {file.size:,} bytes")
        whole = memoryview(file._map(end))
        return [
            framework.wrap(whole[e.offset : e.offset + e.size], e, measures[e.name][1])
            for e in chosen
        ]

    return load_split(entries, is_mappable, map_all, partial(framework.load, reader))
