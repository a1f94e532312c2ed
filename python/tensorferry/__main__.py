"""The commands that need Python. The tensorferry program hands over to this."""

from __future__ import annotations

import argparse
import os
import resource
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ._commands import convert, inspect, verify
from ._commands.output import FAILED, USAGE, complain

_CHECKPOINT = "a safetensors file, a file from torch.save, a shard index, or a folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see '{self.prog} --help'")
        sys.exit(USAGE)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tensorferry")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser(
        "verify",
        help="check checkpoints",
        description="Check the structure and the checksums of checkpoints, without loading them.",
        epilog="Exit status: 0 if all are sound, 1 if any is damaged or unreadable, 2 for misuse.",
    )
    command.add_argument("paths", nargs="+", metavar="PATH", help=_CHECKPOINT)
    command.set_defaults(run=verify.run)

    command = commands.add_parser("inspect", help="list a checkpoint's tensors and metadata")
    command.add_argument("path", metavar="PATH", help=_CHECKPOINT)
    command.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    command.set_defaults(run=inspect.run)

    command = commands.add_parser("convert", help="turn a checkpoint into safetensors")
    command.add_argument("source", metavar="SOURCE", help=_CHECKPOINT)
    command.add_argument("destination", metavar="DESTINATION", help="a file or a folder")
    command.add_argument("--dtype", choices=convert.DTYPES, help="cast floating-point tensors")
    command.add_argument("--max-shard-size", metavar="SIZE", help="write a folder of shards")
    command.add_argument(
        "--skip-unsupported", action="store_true", help="leave out what safetensors can't hold"
    )
    command.set_defaults(run=convert.run)

    options = vars(parser.parse_args(arguments))
    status: int = options.pop("run")(**options)
    sys.stdout.flush()
    return status


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Only convert has anything to clean up.
    warnings.showwarning = lambda message, *_, **__: complain(str(message))
    with suppress(OSError, ValueError):  # Every file of a checkpoint is open at once.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        sys.exit(main())
    except OSError as failure:
        complain(f"cannot write to standard output: {failure.strerror}")
        os._exit(FAILED)  # An ordinary exit would try the output again.
