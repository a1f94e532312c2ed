"""The types of the arguments that most saves and loads take."""

from os import PathLike

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    from ._native import _Memory

    Memory = _Memory

    class _Bar(Protocol):
        total: Any

        def update(self, n: int, /) -> object: ...

    Progress = Callable[[int, int], object] | _Bar | None
else:
    Memory = Progress = object

AnyPath = str | bytes | PathLike[str] | PathLike[bytes]
