"""One-shot reads and writes."""

from __future__ import annotations

from .. import _not_atomic  # noqa: F401  (The extension calls it, perhaps when imports fail.)
from .._native import Engine, File, Request, open_replacement
from .._torch_memory import is_on_disk, pieces_of, refuse_bad_source
from .._types import AnyPath, Memory, Progress
from .progress import expect, reporting, wait

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from typing import TypeVar

    _Into = TypeVar("_Into", bound=Memory)


def read(
    path: AnyPath,
    into: _Into,
    *,
    offset: int = 0,
    validate: bool = False,
    engine: Engine | None = None,
    progress: Progress = None,
) -> _Into:
    """Fill all of `into` from `path`, starting at `offset`, and return it.

    Raises EOFError if the file is too short, OSError if I/O fails.
    """
    with reporting(progress), File(path, engine=engine) as file:
        _see_through(file.read(into, offset, validate=validate))
    return into


def write(
    path: AnyPath,
    source: Memory,
    *,
    durable: bool = True,
    atomic: bool | None = None,
    validate: bool = False,
    engine: Engine | None = None,
    progress: Progress = None,
) -> None:
    """Replace `path` with the bytes of `source`, atomically where that can be done.

    After an error, Ctrl-C or a crash, the path holds the old file or the new one, whole.
    Where it has to be written in place, this warns once; `atomic=True` refuses instead, and
    `atomic=False` always writes in place. `durable=False` skips the fsyncs, and nothing else.
    """
    refuse_bad_source(source)
    with (
        reporting(progress),
        open_replacement(path, durable=durable, atomic=atomic, engine=engine) as file,
    ):
        if not is_on_disk(source):
            _see_through(file.write(source, validate=validate))
            return
        expect(lambda: source.nbytes)  # type: ignore[union-attr]
        offset = 0
        for piece in pieces_of(source):
            offset += wait_or_cancel(file.write(piece, offset, validate=validate))


def _see_through(request: Request) -> None:
    expect(request._size)
    wait_or_cancel(request)


def wait_or_cancel(request: Request) -> int:
    """Wait on behalf of a blocking call, which must not leave its request running."""
    try:
        return wait(request)
    except BaseException:
        request.cancel()
        raise
