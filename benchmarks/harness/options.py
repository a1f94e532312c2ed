"""The options and the opening steps that the benchmarks share."""

import argparse
import contextlib
import fnmatch
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.harness import disk


def _directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def parser(name: str, description: str | None, rounds: int = 0) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog=f"python -m {name}", description=description)
    made.add_argument("--dir", type=_directory, help="on the drive to measure (default: build/)")
    if rounds:
        text = f"timed turns of each contender (default: {rounds})"
        made.add_argument("--rounds", type=count, default=rounds, help=text)
    return made


def add_rows(to: argparse.ArgumentParser, names: Sequence[str]) -> None:
    """--rows takes patterns, and gives a list of the names that each matches."""

    def matching(pattern: str) -> list[str]:
        if not (found := fnmatch.filter(names, pattern)):
            raise argparse.ArgumentTypeError(f"nothing matches {pattern!r} in {', '.join(names)}")
        return found

    text = f"names or patterns: {', '.join(names)}"
    to.add_argument("--rows", nargs="+", type=matching, default=[names], help=text)


def add_peers(to: argparse.ArgumentParser, installed: Mapping[str, object]) -> None:
    """`installed` has something true for each peer that can run."""

    def peer(name: str) -> str:
        if name in installed and not installed[name]:
            raise argparse.ArgumentTypeError(f"{name} is not installed")
        return name

    usual, text = list(filter(installed.get, installed)), "default: those that are installed"
    to.add_argument("--peers", nargs="*", type=peer, choices=installed, default=usual, help=text)


@contextlib.contextmanager
def direct_scratch(parent: Path | None) -> Iterator[Path]:
    with disk.scratch_directory(parent) as directory:
        if not disk.takes_direct_io(directory):
            sys.exit(f"{directory.parent} has no direct I/O, so no limit to measure: pass --dir")
        yield directory
