"""What autograd knows of a saved tensor: whether it has changed, and who else has its memory."""

from torch import Tensor, UntypedStorage

from .lookup import find

_use_count = find("torch._C", "_storage_Use_Count")


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place, through any view."""
    return tensor._version


def has_tensors(storage: UntypedStorage) -> bool:
    """Whether any tensor may still use it. The storage object itself counts as one user."""
    return not _use_count or bool(_use_count(storage._cdata) > 1)
