"""fio as a contender: an independent check on the limit."""

import contextlib
import json
import math
import os
import shutil
import subprocess

from benchmarks.contenders import limit
from benchmarks.harness import disk, timing
from benchmarks.harness.jobs import PIECE, Job, Run, Work
from benchmarks.harness.timing import Sample


def version() -> str | None:
    if shutil.which("fio") is None:
        return None
    return subprocess.check_output(["fio", "--version"], text=True).strip()


def plan(settings: limit.Settings, job: Job, *, uring: bool) -> Run:
    """fio times itself, so its start-up and its fallocate are not held against it."""
    command = [
        "fio",
        "--name=job",
        "--output-format=json",
        f"--ioengine={'io_uring' if uring else 'libaio'}",
        "--direct=1",
        f"--bs={math.gcd(settings.block_size, job.size)}",
        f"--iodepth={settings.depth}",
        "--iodepth_batch_submit=0",  # all that are ready
        f"--iodepth_batch_complete_max={settings.depth}",
    ]
    if job.offsets:
        reads = "".join(f"{job.path.name} read {at} {PIECE}\n" for at in job.offsets)
        job.path.with_name("fio.log").write_text(
            f"fio version 2 iolog\n{job.path.name} add\n{job.path.name} open\n{reads}"
        )
        command += ["--read_iolog=fio.log", f"--io_size={job.size}"]
    else:
        command += [f"--filename={job.path.name}", f"--size={job.size}"]
        command += ["--rw=write", "--end_fsync=1"] if job.work.writes else ["--rw=read"]

    def run() -> Sample:
        # Registering its buffers touches them before the clock starts, if it may lock memory.
        # Not for writes: with this option, the fsync of fio 3.33 flushes nothing.
        if uring and not job.work.writes:
            with contextlib.suppress(subprocess.CalledProcessError):
                return _run([*command, "--fixedbufs"], job)
        return _run(command, job)

    return run


def _run(command: list[str], job: Job) -> Sample:
    # The tunable puts fio's buffers on transparent huge pages, like the limit's.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output(command, cwd=job.path.parent, env=environment, text=True)
    report = json.loads(output[output.index("{") :])["jobs"][0]
    moved = report["write" if job.work.writes else "read"]
    if moved["io_bytes"] != job.size:
        raise OSError(f"fio moved {moved['io_bytes']} of {job.size} bytes")
    seconds = max(moved["runtime"], 1) / 1000
    cpu_seconds = seconds * (report["usr_cpu"] + report["sys_cpu"]) / 100
    if job.work is Work.NEW_FILE:
        seconds += timing.timed(lambda: disk.fsync(job.path.parent)).seconds
    return Sample(seconds, cpu_seconds)
