"""Drop-in replacements for torch.distributed.checkpoint's FileSystemWriter and FileSystemReader."""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]
