"""Move tensors between memory and NVMe storage at the device's limit."""

from . import _torch_memory as _torch_memory
from ._errors import ChecksumError, FormatError
from ._io.whole_file import read, write
from ._io.writer import Writer
from ._native import Engine, File, Request, Store, __version__, empty, registered
from ._switch import install, uninstall
from ._verify import verify

__all__ = [
    "ChecksumError",
    "Engine",
    "File",
    "FormatError",
    "Request",
    "Store",
    "Writer",
    "__version__",
    "empty",
    "install",
    "read",
    "registered",
    "uninstall",
    "verify",
    "write",
]
