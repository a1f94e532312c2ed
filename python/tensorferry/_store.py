"""The swap store."""

from ._native import Store

__all__ = ["Store"]
