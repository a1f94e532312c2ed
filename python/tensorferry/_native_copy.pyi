from collections.abc import Iterable

from ._native import _Memory

def copy_many(pairs: Iterable[tuple[_Memory, _Memory]], /) -> None: ...
