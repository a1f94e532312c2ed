"""Errors about a file's contents."""


class FormatError(ValueError):
    """A file is damaged, or is not of the format that was asked for."""

    __module__ = "tensorferry"


class ChecksumError(FormatError):
    """A file's bytes are not the ones that were saved."""

    __module__ = "tensorferry"
