"""The sequential writer."""

from __future__ import annotations

import io
import os

from .._native import Engine, Stream, parse_size
from .._torch_memory import is_on_disk, pieces_of
from .._types import AnyPath, Memory

_MOST_BUFFERS = 1024


class Writer(io.BufferedIOBase):
    """A binary file object that writes in the background, and replaces `path` when closed.

    It is thrown away if a write fails or is interrupted, if its `with` block ends in an
    exception, or if it is never closed. `durable=False` skips the fsyncs, and nothing else.
    `atomic` is as for `tensorferry.write`.
    """

    __module__ = "tensorferry"
    mode = "wb"
    _follows_links = False

    def __init__(
        self,
        path: AnyPath,
        *,
        durable: bool = True,
        atomic: bool | None = None,
        buffer_size: int | str | None = None,
        buffers: int = 4,
        engine: Engine | None = None,
    ) -> None:
        if not 2 <= buffers <= _MOST_BUFFERS:
            raise ValueError(f"buffers must be from 2 to {_MOST_BUFFERS}, not {buffers}")
        size = parse_size(buffer_size) if isinstance(buffer_size, str) else buffer_size
        if size == 0:
            raise ValueError("buffer_size must be at least 4 KiB")
        self.name = os.fspath(path)
        self._stream = Stream(
            self.name, durable, atomic, self._follows_links, size or 0, buffers, engine
        )

    def write(self, source: Memory, /) -> int:
        """Append all of a buffer or tensor, which is then free to change. Gives its size."""
        if not is_on_disk(source):
            return self._stream.write(source)
        try:
            return self._stream.write(b"") + sum(map(self._stream.write, pieces_of(source)))
        except BaseException:
            self._stream.discard()  # It may hold a part of the tensor.
            raise

    def flush(self) -> None:
        """Raise any failure so far. It does not wait: the file is not whole before `close`."""
        self._stream.write(b"")

    def tell(self) -> int:
        if self.closed:
            raise ValueError(f"I/O operation on closed file {self.name!r}")
        return self._stream.size

    def writable(self) -> bool:
        return True

    @property
    def closed(self) -> bool:
        return self._stream.closed

    def close(self) -> None:
        """Write the rest and publish the file, or raise the failure of any write."""
        self._stream.close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stream.discard()

    def __del__(self) -> None:
        """Unlike other files, this one must not be closed by default: it may be incomplete."""

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}tensorferry.Writer {self.name!r}>"
