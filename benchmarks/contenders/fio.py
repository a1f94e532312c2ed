"""fio as a contender: an independent check on the limit."""

import contextlib
import json
import math
import os
import shutil
import subprocess

from benchmarks.contenders import limit
from benchmarks.harness import disk, timing
from benchmarks.harness.tasks import PIECE, Run, Task, Work
from benchmarks.harness.timing import Sample


def version() -> str | None:
    if shutil.which("fio") is None:
        return None
    return subprocess.check_output(["fio", "--version"], text=True).strip()


def plan(settings: limit.Settings, task: Task, *, uring: bool) -> Run:
    """fio times itself, so its start-up and its fallocate are not held against it."""
    command = [
        "fio",
        "--name=job",
        "--output-format=json",
        f"--ioengine={'io_uring' if uring else 'libaio'}",
        "--direct=1",
        f"--bs={math.gcd(settings.block_size, task.size)}",
        f"--iodepth={settings.depth}",
        "--iodepth_batch_submit=0",  # all that are ready
        f"--iodepth_batch_complete_max={settings.depth}",
    ]
    if task.offsets:
        reads = "".join(f"{task.path.name} read {at} {PIECE}\n" for at in task.offsets)
        task.path.with_name("fio.log").write_text(
            f"fio version 2 iolog\n{task.path.name} add\n{task.path.name} open\n{reads}"
        )
        command += ["--read_iolog=fio.log", f"--io_size={task.size}"]
    else:
        command += [f"--filename={task.path.name}", f"--size={task.size}"]
        command += ["--rw=write", "--end_fsync=1"] if task.work.writes else ["--rw=read"]

    def run() -> Sample:
        # Registering its buffers touches them before the clock starts, if it may lock memory.
        # Not for writes: with this option, the fsync of fio 3.33 flushes nothing.
        if uring and not task.work.writes:
            with contextlib.suppress(subprocess.CalledProcessError):
                return _run([*command, "--fixedbufs"], task)
        return _run(command, task)

    return run


def _run(command: list[str], task: Task) -> Sample:
    # The tunable puts fio's buffers on transparent huge pages, like the limit's.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output(command, cwd=task.path.parent, env=environment, text=True)
    report = json.loads(output[output.index("{") :])["jobs"][0]
    moved = report["write" if task.work.writes else "read"]
    if moved["io_bytes"] != task.size:
        raise OSError(f"fio moved {moved['io_bytes']} of {task.size} bytes")
    seconds = max(moved["runtime"], 1) / 1000
    cpu_seconds = seconds * (report["usr_cpu"] + report["sys_cpu"]) / 100
    if task.work is Work.NEW_FILE:
        seconds += timing.timed(lambda: disk.fsync(task.path.parent)).seconds
    return Sample(seconds, cpu_seconds)
