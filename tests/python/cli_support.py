"""Running the `tensorferry` program. FERRY_TEST_PROGRAM picks another build of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = os.path.abspath(
    os.environ.get("FERRY_TEST_PROGRAM") or Path(sys.executable).with_name("tensorferry")
)
SMALL = ("--size", "64K", "--loops", "1")


def command(*arguments):
    return [PROGRAM, *arguments]


def run(*arguments, under=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*under, *command(*arguments)], encoding="utf-8", timeout=100, **options)


def bench(*arguments, **options):
    """The report of a small run that must succeed. Later flags override the small ones."""
    result = run("bench", "--json", *SMALL, *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def assert_refused(result, status, *phrases):
    assert result.returncode == status, result.stderr
    assert not result.stdout
    [line] = result.stderr.splitlines()
    assert line.startswith("tensorferry: ")
    for phrase in phrases:
        assert phrase in line
