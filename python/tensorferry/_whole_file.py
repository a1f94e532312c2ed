"""One-shot reads and writes."""

from __future__ import annotations

from ._native import Engine, File, Request, open_replacement

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from typing import TypeVar

    from ._native import _Memory, _Path

    _Into = TypeVar("_Into", bound=_Memory)


def read(
    path: _Path,
    into: _Into,
    *,
    offset: int = 0,
    validate: bool = False,
    engine: Engine | None = None,
) -> _Into:
    """Fill all of `into` from `path`, starting at `offset`, and return it.

    Raises EOFError if the file is too short, OSError if I/O fails.
    """
    with File(path, engine=engine) as file:
        wait_or_cancel(file.read(into, offset, validate=validate))
    return into


def write(
    path: _Path,
    source: _Memory,
    *,
    durable: bool = True,
    validate: bool = False,
    engine: Engine | None = None,
) -> None:
    """Replace `path` with the bytes of `source`, atomically.

    After an error, Ctrl-C or a crash, the path holds the old file or the new one, whole.
    `durable=False` skips the fsyncs, and nothing else.
    """
    with open_replacement(path, durable=durable, engine=engine) as file:
        wait_or_cancel(file.write(source, validate=validate))


def wait_or_cancel(request: Request) -> int:
    """Wait on behalf of a blocking call, which must not leave its request running."""
    try:
        return request.wait()
    except BaseException:
        request.cancel()
        raise
