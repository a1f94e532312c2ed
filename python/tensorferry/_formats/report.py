"""What verify found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Report(NamedTuple):
    """A description of a checkpoint in which nothing was found wrong."""

    format: str
    files: int
    items: int  # Tensors or records.
    nbytes: int
    checksummed: int  # Items that had a checksum to compare.
    skipped: tuple[str, ...] = ()  # Files of a folder that are in a format with no way to check.


def combine(reports: Sequence[Report], skipped: Sequence[str] = ()) -> Report:
    return Report(
        format=", ".join(dict.fromkeys(report.format for report in reports)),
        files=sum(report.files for report in reports),
        items=sum(report.items for report in reports),
        nbytes=sum(report.nbytes for report in reports),
        checksummed=sum(report.checksummed for report in reports),
        skipped=tuple(skipped),
    )
