"""Finding a name that may not be there."""

import importlib
from typing import Any


def find(module: str, name: str) -> Any:
    """The module's attribute, or None if either is missing."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
