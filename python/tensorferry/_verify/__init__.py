"""Checking checkpoints."""

from __future__ import annotations

from .._types import AnyPath

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from .._formats.report import Report


def verify(path: AnyPath) -> Report:
    """Check the structure and the checksums of a checkpoint, without loading it.

    `path` is a safetensors file, a file from torch.save, a shard index, a distributed
    checkpoint's folder, or a folder of any of those. Raises FormatError for a damaged file, its
    subclass ChecksumError for a wrong checksum, and OSError if it can't be read. The result's
    `checksummed` says how many of its `items` had a checksum.
    """
    from .paths import verify_path  # Keeps importing the package quick.

    return verify_path(path)
