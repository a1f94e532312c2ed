"""Telling what a file is from its first bytes, to explain why it can't be loaded."""

from __future__ import annotations

import enum
import os
import reprlib

from .._errors import FormatError
from .._io.batch import read_bytes
from .._native import File, describe_kind, identify_head
from .._types import AnyPath

HEAD_BYTES = 512


class Kind(enum.Enum):
    """As the C library numbers them."""

    SAFETENSORS = 0
    ZIP = 1
    PICKLE = 2
    TAR = 3
    LFS_POINTER = 4
    HTML = 5
    JSON = 6
    NUMPY = 7
    GGUF = 8
    HDF5 = 9
    COMPRESSED = 10
    EMPTY = 11
    UNKNOWN = 12


def identify(head: bytes | bytearray) -> Kind:
    """What a file that starts with these bytes, up to HEAD_BYTES of them, seems to be."""
    return Kind(identify_head(head))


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
    return FormatError(f"{os.fsdecode(path)}: not {expected}: it is {describe_kind(kind.value)}")
