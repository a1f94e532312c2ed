"""Telling what a file is from its first bytes, to explain why it can't be loaded."""

from __future__ import annotations

import enum
import os
import reprlib

from .._errors import FormatError
from .._io.batch import read_bytes
from .._native import File
from .._types import AnyPath

HEAD_BYTES = 512


class Kind(enum.Enum):
    """Each value completes the sentence "The file is ..."."""

    SAFETENSORS = "a safetensors file; load it with tensorferry.torch.load_file"
    ZIP = "a zip archive, as torch.save writes; load it with tensorferry.torch.load"
    PICKLE = "a pickle, as in torch.save's legacy format; load it with tensorferry.torch.load"
    TAR = "a tar archive"
    LFS_POINTER = "a Git LFS pointer, not the data that it stands for; fetch that with git lfs pull"
    HTML = "an HTML or XML page, probably the error from a failed download"
    JSON = "JSON text"
    NUMPY = "a NumPy .npy file; load it with numpy.load"
    GGUF = "a GGUF file"
    HDF5 = "an HDF5 file"
    COMPRESSED = "a compressed file; unpack it first"
    EMPTY = "empty"
    UNKNOWN = "of an unknown format"


_MAGIC = (
    ((b"PK\x03\x04", b"PK\x05\x06"), Kind.ZIP),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), Kind.PICKLE),
    ((b"L119547037146038801333356L",), Kind.PICKLE),  # torch's magic number, in protocol 0 or 1.
    ((b"\x93NUMPY",), Kind.NUMPY),
    ((b"GGUF",), Kind.GGUF),
    ((b"\x89HDF",), Kind.HDF5),
    ((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"), Kind.COMPRESSED),
)
_TEXT = (
    ((b"version https://git-lfs", b"version https://hawser"), Kind.LFS_POINTER),
    ((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--", b"<error"), Kind.HTML),
    ((b"{",), Kind.JSON),
)


def identify(head: bytes | bytearray) -> Kind:
    """What a file that starts with these bytes, up to HEAD_BYTES of them, seems to be."""
    if not head:
        return Kind.EMPTY
    # First, since a header's length can begin like any of the others.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return Kind.SAFETENSORS
    for prefixes, kind in _MAGIC:
        if head.startswith(prefixes):
            return kind
    if head[257:262] == b"ustar":
        return Kind.TAR
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for openings, kind in _TEXT:
        if text.startswith(openings) and 0 not in head:
            return kind
    return Kind.UNKNOWN


def identify_file(file: File) -> Kind:
    return identify(read_bytes(file, 0, min(file.size, HEAD_BYTES)))


def identify_path(path: str) -> Kind:
    with File(path) as file:
        return identify_file(file)


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = 300
    return shortener.repr(value)


def wrong_kind(path: AnyPath, kind: Kind, expected: str) -> FormatError:
    """The error for a file that is not what was expected, such as "a safetensors file"."""
    return FormatError(f"{os.fsdecode(path)}: not {expected}: it is {kind.value}")
