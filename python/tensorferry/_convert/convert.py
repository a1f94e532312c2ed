"""Writing a checkpoint's contents as safetensors."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from .._formats.contents import Contents
from .._formats.kinds import Kind, identify_path, shown
from .._formats.safetensors.shards import is_index
from .._formats.safetensors.writer import write_tensors
from .._io.progress import reporting
from .._native import describe_kind
from .._types import Progress
from .pieces import check_shared_blocks, is_in_order
from .stream import Stream

_ONE_SHARD = 1 << 60
# What an earlier result may be, whole or damaged, and what a failed download leaves.
_REPLACEABLE = (Kind.SAFETENSORS, Kind.UNKNOWN, Kind.EMPTY, Kind.LFS_POINTER, Kind.HTML)
_TOO_NARROW_TO_CAST = ("F4", "F6_E2M3", "F6_E3M2")


def keeps_dtype(stored: str) -> bool:
    """Whether a cast leaves such a tensor alone, though it holds floats."""
    return stored in _TOO_NARROW_TO_CAST


def convert(
    contents: Contents,
    destination: str,
    dtype: str | None,
    max_shard_size: int | str | None,
    progress: Callable[[str], Progress],
) -> dict[str, int]:
    """Gives, by tensor, how many finite values the cast made infinite."""
    if max_shard_size is None and (destination.endswith("/") or os.path.isdir(destination)):
        max_shard_size = _ONE_SHARD
    _refuse_own_source(contents, destination)
    if max_shard_size is None:
        _refuse_other_file(destination)
    _refuse_too_large(contents)
    names, tensors = list(contents.tensors), list(contents.tensors.values())
    dtypes = [dtype if dtype and _is_cast(each.dtype) else each.dtype for each in tensors]
    metadata = contents.metadata
    if contents.format != "safetensors":
        metadata = {"format": "pt"} | (metadata or {})  # transformers looks for it.

    with reporting(progress("checking")):
        check_shared_blocks(tensors)
    stream = Stream(tensors, dtypes)
    specs = list(zip(names, dtypes, (tensor.shape for tensor in tensors), strict=True))
    with reporting(progress("converting")):
        write_tensors(destination, specs, stream.produce, metadata, max_shard_size=max_shard_size)
    return {names[number]: count for number, count in sorted(stream.overflows.items())}


def _is_cast(stored: str) -> bool:
    return stored.startswith(("F", "BF")) and not keeps_dtype(stored)


def _refuse_too_large(contents: Contents) -> None:
    """A few bytes in a file can be expanded to any size."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name, tensor in contents.tensors.items():
        if tensor.size > memory and not is_in_order(tensor):
            raise MemoryError(
                f"tensor {shown(name)} is not stored in row-major order, and putting it in order "
                f"needs {tensor.size:,} bytes of memory"
            )


def _refuse_own_source(contents: Contents, destination: str) -> None:
    """A cast loses bits, and a slip of the hand should not cost the only copy."""
    if not os.path.exists(destination):
        return
    for path in (*contents.paths, *contents.index_paths):
        # In a folder, the writer replaces and removes only safetensors.
        folders = {os.path.dirname(path) or ".", os.path.dirname(os.path.realpath(path))}
        is_at_risk = contents.format == "safetensors" or path.endswith(".safetensors")
        if any(os.path.samefile(destination, p) for p in (path, *(folders if is_at_risk else ()))):
            reason = f"it is or holds the source, {shown(path)}; convert to another place"
            raise OSError(errno.EINVAL, reason, destination)


def _refuse_other_file(destination: str) -> None:
    """Where a shell expands `convert *.pt` to two names, the second is no destination."""
    if is_index(destination):
        reason = "it is named like a shard index; for shards, name a folder and a shard size"
        raise OSError(errno.EINVAL, reason, destination)
    if os.path.isfile(destination) and (kind := identify_path(destination)) not in _REPLACEABLE:
        what = describe_kind(kind.value).partition(";")[0]  # The rest says how to load it.
        reason = f"it is {what}; convert replaces only safetensors, so name another destination"
        raise OSError(errno.EEXIST, reason, destination)
