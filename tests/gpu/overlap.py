"""How well the staged path overlaps copies with the drive, on a simulated link as fast as it.

Usage: python -m tests.gpu.overlap [DIR]. With no overlap the ratio would be 2.
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import numpy as np
from fake_gpu import FakeGpu

import tensorferry as ferry
from benchmarks import disk, harness, payload, report
from benchmarks.jobs import Work, Workspace

SIZE = payload.GIB
ROUNDS = 5
CASES = {
    "read": (Work.READ, False),
    "overwrite": (Work.OVERWRITE, False),
    "overwrite and fsync": (Work.OVERWRITE, True),
}


def measure(gpu, workspace, case, host, array):
    work, syncs = CASES[case]
    job, engine = workspace.job(work), ferry.Engine(gds=False)

    def contender(memory, contents):
        def run():
            with ferry.File(job.path, "r+", engine=engine) as file:
                (file.write if work.writes else file.read)(memory).wait()
                if syncs:
                    file.sync()

        return workspace.contender(job, run, contents)

    def race(contenders, rounds):
        return harness.interleave(contenders, rounds=rounds, before_each=workspace.lead_in(job))

    drive = contender(host, host)
    link_seconds = statistics.median(each.seconds for each in race({0: drive}, 2)[0])
    gpu.set("bytes_per_s", int(SIZE / link_seconds))
    both = contender(array, np.frombuffer(gpu.contents(array.address, SIZE), np.uint8))
    samples = race({"drive": drive, "both": both}, ROUNDS)
    ratios = [
        together.seconds / max(alone.seconds, link_seconds)
        for alone, together in zip(samples["drive"], samples["both"], strict=True)
    ]
    speeds = [f"{harness.gb_per_s(each, SIZE):.2f}" for each in samples.values()]
    link = f"{SIZE / link_seconds / 1e9:.2f}"
    return [case, link, *speeds, f"{harness.Spread.of(ratios):.2f}"]


def main():
    gpu = FakeGpu()
    gpu.set("latency_us", 10)
    with disk.scratch_directory(Path(sys.argv[1]) if sys.argv[1:] else None) as directory:
        workspace = Workspace(directory, SIZE)
        memory = payload.huge_buffer(SIZE), gpu.array(SIZE)
        rows = [measure(gpu, workspace, case, *memory) for case in CASES]
    header = ["1 GiB", "Link, GB/s", "Drive alone, GB/s", "Both, GB/s", "Time, x the slower"]
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
