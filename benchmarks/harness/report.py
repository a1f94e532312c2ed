"""Markdown tables, and a description of the machine that the figures belong to."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import disk

ABSENT = "-"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def tables(*parts: tuple[Sequence[str], Sequence[Sequence[str]]], setup: dict[str, str]) -> str:
    """Each header and its rows, if it has any, and then the set-up."""
    every = [*parts, (["Set-up", ""], list(setup.items()))]
    return "\n\n".join(table(header, rows) for header, rows in every if rows)


def method(rounds: int, limit: str) -> dict[str, str]:
    figures = f"median (lowest-highest) of {rounds} rounds after a warm-up"
    return {"Figures": figures, "Limit": limit}


def file_system(directory: Path) -> tuple[str, str]:
    """The type and the options of the mount that holds an absolute path."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    above = [mount for mount in reversed(mounts) if directory.is_relative_to(mount[1])]
    mount = max(above, key=lambda mount: len(mount[1]))
    return mount[2], mount[3]


def machine(directory: Path, packages: Sequence[str]) -> dict[str, str]:
    cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":", 1)[1].strip() for line in cpu_lines if line.startswith("model name")]
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "CPU": f"{len(os.sched_getaffinity(0))} x {models[0] if models else platform.machine()}",
        "Memory": f"{memory_gib:.0f} GiB",
        "Huge pages": huge_pages.read_text().strip() if huge_pages.exists() else "none",
        "Drive": _drive(directory),
        "File system": "{} ({})".format(*file_system(directory)),
        "Linux": platform.release(),
        "Python": platform.python_version(),
    } | {name: importlib.metadata.version(name) for name in packages}


def _drive(directory: Path) -> str:
    device = disk.block_device(directory).resolve()
    if not device.exists():
        return "not a block device"
    models = [place / "device/model" for place in (device, device.parent)]
    return " ".join([device.name, *(m.read_text().strip() for m in models if m.exists())])
