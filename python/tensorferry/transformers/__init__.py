"""Models of transformers that are larger than memory."""

from ._loading import from_pretrained

__all__ = ["from_pretrained"]
