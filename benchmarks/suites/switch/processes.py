"""What only a new process can show: its start-up, and how far its memory rises."""

import functools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.harness import disk, memory, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.timing import Contender, Spread

START_UP_HEADER = ["Start-up, ms", "Under the switch", "Added"]
MEMORY_HEADER = ["Job", "State", "Rise while saving, MiB", "Resuming"]
MEMORY_ROWS = {
    f"memory-{framework}-{optimizer}".lower(): f"{framework}:{optimizer}"
    for framework in ("Trainer", "Lightning")
    for optimizer in ("AdamW", "offload")
}
_JOBS = disk.BUILD_DIRECTORY.parent / "tests/python/support/large_jobs.py"
_STARTS_A_ROUND = 15
_LAYER_MIB = 8
# Our .pth file alone: the modules that other packages' files import would come free.
_START = """
import site, sys
sys.path.append(sys.argv[1])
before = len(sys.meta_path)
site.addpackage(sys.argv[1], "tensorferry.pth", set())
sys.exit(len(sys.meta_path) - before != int(sys.argv[2]))
"""


def start_up(rounds: int) -> list[str]:
    """From launch to exit."""

    def start(setting: str) -> None:
        command = [sys.executable, "-S", "-c", _START, sysconfig.get_path("platlib"), setting]
        subprocess.run(command, env=os.environ | {"TENSORFERRY": setting}, check=True)

    contenders = {setting: Contender(functools.partial(start, setting)) for setting in "01"}
    off, on = timing.interleave(contenders, rounds=rounds * _STARTS_A_ROUND).values()
    added = Spread.of(1e3 * (b.seconds - a.seconds) for a, b in zip(off, on, strict=True))
    return [*(f"{timing.seconds(each, 1e3).median:.1f}" for each in (off, on)), f"{added:.1f}"]


def rises(directory: Path, row: str, state: int) -> list[str]:
    """In anonymous memory. The job fails unless it resumes with the state that it saved."""
    job = MEMORY_ROWS[row]
    labels = [job.replace(":", ", "), f"{state / 1e9:.2g} GB"]
    if not memory.fits(directory, on_disk=5 * state, in_memory=2 * state):
        return [*labels, memory.DOES_NOT_FIT, report.ABSENT]
    mib = _LAYER_MIB * max(1, round(state / MIB / _LAYER_MIB))
    done = subprocess.run(
        [sys.executable, _JOBS, directory, str(mib), job],
        env=os.environ | {"TENSORFERRY": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    found = json.loads(done.stdout.splitlines()[-1])[job]
    return [*labels, str(found["saving"]), str(found["resuming"])]
