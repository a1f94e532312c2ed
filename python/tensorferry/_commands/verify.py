"""tensorferry verify."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from .._formats.report import Report
from .._verify import verify
from .output import FAILURES, OK, complain_of, count_of, one_line


def run(paths: Sequence[str]) -> int:
    return max(map(_verify_and_tell, paths))


def _verify_and_tell(path: str) -> int:
    try:
        report = verify(path)
    except FAILURES as error:
        return complain_of(error, path)
    print(one_line(f"{path}: {_describe(report)}"))
    for skipped in report.skipped:
        print(one_line(f"{skipped}: skipped: its format can't be checked"))
    sys.stdout.flush()
    return OK


def _describe(report: Report) -> str:
    if not report.checksummed:
        checksums = "no checksums, so only the structure was checked"
    elif report.checksummed == report.items:
        checksums = "all checksums match"
    else:
        checksums = f"{report.checksummed:,} checksums match, and the other items have none"
    counts = {"file": report.files, "item": report.items, "byte": report.nbytes}
    contents = ", ".join(count_of(count, noun) for noun, count in counts.items())
    return f"OK: {checksums} ({report.format}: {contents})"
