"""Move tensors between memory and NVMe storage at the device's limit."""

from ._native import Engine, File, Request, __version__, empty
from ._whole_file import read, write

__all__ = ["Engine", "File", "Request", "__version__", "empty", "read", "write"]
