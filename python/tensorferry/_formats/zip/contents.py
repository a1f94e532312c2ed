"""The contents of a file from torch.save, found without running anything from its pickle."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from ..._errors import FormatError
from ..._io.strides import spanned_items
from ..._io.whole_file import wait_or_cancel
from ..._native import File
from ..contents import Block, Chunk, Contents, StoredTensor
from ..kinds import shown
from .flatten import Leaf, Unsupported, View, flatten
from .reader import Archive, Extent
from .verify import has_checksum

SAVE_AGAIN = "load it with torch and save it again"


def add_zip(contents: Contents, path: str, files: ExitStack) -> None:
    file = files.enter_context(File(path))
    archive = Archive(Extent(file, path, 0, file.size))
    add_leaves(contents, archive, flatten(read_pickle(archive), path))
    contents.paths.append(path)


def read_pickle(archive: Archive) -> bytes:
    """Refuses an archive whose records are not a tensor's bytes as safetensors has them."""
    if "constants.pkl" in archive.records:
        problem = "it is TorchScript; load it with torch.jit.load and save its state_dict()"
    elif archive.record("data.pkl") and archive.is_compressed:
        problem = f"its records have been compressed; {SAVE_AGAIN}"
    elif "byteorder" in archive.records and bytes(archive.read("byteorder")) != b"little":
        problem = f"it is big-endian; {SAVE_AGAIN}"
    else:
        return bytes(archive.read("data.pkl"))
    raise FormatError(f"{archive.extent.label}: {problem}")


def add_leaves(contents: Contents, archive: Archive, leaves: Sequence[tuple[str, Leaf]]) -> None:
    blocks = find_blocks(archive, [(n, leaf) for n, leaf in leaves if isinstance(leaf, View)])
    for name, leaf in leaves:
        if isinstance(leaf, Unsupported):
            contents.unsupported[name] = leaf.what
        elif isinstance(leaf, View):
            chunk = chunk_of(leaf, blocks[leaf.record], [0] * len(leaf.shape))
            contents.add_tensor(name, tensor_of(leaf.dtype, leaf.item_size, leaf.shape, [chunk]))
        else:
            contents.add_metadata(name, leaf)


def find_blocks(archive: Archive, views: Sequence[tuple[str, View]]) -> dict[str, Block]:
    """By record. Their local headers are read in one request."""
    extent = archive.extent
    users = {view.record: name for name, view in reversed(views)}
    records = [archive.record(name) for name in users]
    unread = {
        record: bytearray(record.header_size)
        for record in records
        if not extent.holds(record.header_offset, record.header_size)
    }
    if unread:
        wait_or_cancel(extent.file.read_many([(h, r.header_offset) for r, h in unread.items()]))
    return {
        record.name: Block(
            extent.file,
            archive.data_offset(record, unread.get(record)),
            record.size,
            record.crc if has_checksum(record) else None,
            f"{extent.label}: tensor {shown(users[record.name])}",
        )
        for record in records
    }


def chunk_of(view: View, block: Block, corner: Sequence[int]) -> Chunk:
    span = spanned_items(view.shape, view.strides)
    if span and (view.offset + span) * view.item_size > block.size:
        raise FormatError(f"{block.label} is damaged: its record {view.record!r} is too short")
    start = view.offset * view.item_size
    return Chunk(block, start, view.item_size, view.shape, view.strides, corner, view.sign_bytes)


def tensor_of(
    dtype: str, item_size: int, shape: Sequence[int], chunks: Sequence[Chunk]
) -> StoredTensor:
    # torch counts F4 in pairs along the last axis, and safetensors counts values.
    stated = (*shape[:-1], 2 * shape[-1]) if dtype == "F4" and shape else shape
    return StoredTensor(dtype, stated, item_size, shape, chunks)
