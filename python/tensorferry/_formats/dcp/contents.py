"""The contents of a DCP folder: whole tensors, out of the chunks that its ranks saved."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from ..._errors import FormatError
from ..._native import File
from ..contents import Chunk, Contents, StoredTensor
from ..kinds import shown
from ..zip.contents import add_leaves, chunk_of, find_blocks, read_pickle, tensor_of
from ..zip.flatten import Leaf, Unsupported, View, describe_dtype, flatten, sizes_in
from ..zip.layout import LOCAL_MAGIC
from ..zip.outline import Inert
from ..zip.reader import Archive, Extent
from ..zip.verify import check_records
from .items import extents
from .metadata import Entry, read_listing

# Each tensor's chunks by their corners, with the dtypes that they were found to have.
_Chunks = dict[str, dict[tuple[int, ...], tuple[str, Chunk]]]

_MOST_CELLS_PER_CHUNK = 4096


def add_dcp(contents: Contents, folder: str, files: ExitStack) -> None:
    listing = read_listing(folder)
    chunks: _Chunks = {}
    for path, entries in listing.by_file.items():
        file = files.enter_context(File(path))
        contents.paths.append(str(path))
        with closing(extents(file, path, [entry.item for entry in entries])) as opened:
            for entry, extent in zip(entries, opened, strict=True):
                _add_item(contents, entry, extent, chunks)

    stored = {entry.item.name for entries in listing.by_file.values() for entry in entries}
    if unknown := stored - listing.kinds.keys():
        raise FormatError(f"{folder}: its metadata does not say what {shown(min(unknown))} is")
    for name, kind in listing.kinds.items():
        match name, kind:
            case _ if name in contents.unsupported:
                pass
            case str(), Inert(state={"properties": Inert(state=properties), "size": size}):
                label = f"{folder}: tensor {shown(name)}"
                tensor = _join(label, properties, size, list(chunks.get(name, {}).values()))
                if isinstance(tensor, Unsupported):
                    contents.unsupported[name] = tensor.what
                else:
                    contents.add_tensor(name, tensor)
            case _ if name in chunks or name not in stored:
                raise FormatError(f"{folder}: its metadata lacks part of {shown(name)}")
    contents.index_paths += map(str, listing.metadata_paths)


def _add_item(contents: Contents, entry: Entry, extent: Extent, chunks: _Chunks) -> None:
    name, size = entry.item.name, extent.end - extent.start
    if entry.fields.get("transform_descriptors"):
        contents.unsupported[name] = "compressed, or otherwise transformed"
        return
    if bytes(extent.read(extent.start, min(size, len(LOCAL_MAGIC)))) != LOCAL_MAGIC:
        contents.unsupported[name] = "damaged, or not stored as torch.save would"
        return
    archive = Archive(extent)
    pickled = read_pickle(archive)
    if not entry.is_tensor:
        check_records(archive)
        add_leaves(contents, archive, flatten(pickled, extent.label, name))
        return

    try:
        view, corner = _lone_leaf(pickled), sizes_in(entry.corner)
    except FormatError as error:
        raise FormatError(f"{extent.label}{error}") from None
    if isinstance(view, Unsupported):
        contents.unsupported[name] = view.what
        return
    if not isinstance(view, View) or corner is None:
        raise FormatError(f"{extent.label}: it is no chunk of a tensor, as the metadata says")
    chunk = chunk_of(view, find_blocks(archive, [(name, view)])[view.record], corner)
    if all(chunk.shape):
        # Without collectives, each rank saves its own copy of what is not sharded.
        _, first = chunks.setdefault(name, {}).setdefault(corner, (view.dtype, chunk))
        if first is not chunk and not _are_alike(first, chunk):
            contents.unsupported[name] = "saved by several ranks, and not known to be the same"


@lru_cache(1024)
def _lone_leaf(pickled: bytes) -> Leaf | None:
    leaves = flatten(pickled, "")
    return leaves[0][1] if len(leaves) == 1 else None


def _are_alike(a: Chunk, b: Chunk) -> bool:
    return a.block.crc is not None and (a.block.crc, *a[1:]) == (b.block.crc, *b[1:])


def _join(
    label: str, properties: Any, size: Any, found: list[tuple[str, Chunk]]
) -> StoredTensor | Unsupported:
    match properties, sizes_in(size):
        case (((named, *_) | {"dtype": named}), tuple(shape)):
            described = describe_dtype(named)
        case _:
            raise FormatError(f"{label} has metadata of an unknown form")
    if isinstance(described, Unsupported):
        return described
    dtype, item_size = described
    if any(each != dtype for each, _ in found):
        return Unsupported("made of chunks with different dtypes")
    chunks = [chunk for _, chunk in found]
    if not _fill_exactly(chunks, shape):
        raise FormatError(f"{label} is damaged or incomplete: its chunks do not fill it exactly")
    return tensor_of(dtype, item_size, shape, chunks)


def _fill_exactly(chunks: Sequence[Chunk], shape: Sequence[int]) -> bool:
    if any(len(c.shape) != len(shape) or len(c.corner) != len(shape) for c in chunks):
        return False
    boxes = [[(at, at + n) for at, n in zip(c.corner, c.shape, strict=True)] for c in chunks]
    if any(end > n for box in boxes for (_, end), n in zip(box, shape, strict=True)):
        return False
    if sum(prod(chunk.shape) for chunk in chunks) != prod(shape):
        return False
    # With the right volume, it is enough that none overlap. Their edges cut a grid of few cells.
    edges = [sorted({at for box in boxes for at in box[axis]}) for axis in range(len(shape))]
    if prod(max(0, len(axis) - 1) for axis in edges) > _MOST_CELLS_PER_CHUNK * len(chunks):
        return not chunks
    numbers = [{at: number for number, at in enumerate(axis)} for axis in edges]
    taken: set[tuple[int, ...]] = set()
    for box in boxes:
        for cell in product(*(range(n[a], n[b]) for n, (a, b) in zip(numbers, box, strict=True))):
            if cell in taken:
                return False
            taken.add(cell)
    return True
