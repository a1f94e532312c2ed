"""How well the staged path overlaps copies with the drive, on a simulated link as fast as it.

Usage: python -m tests.gpu.overlap [DIR]. With no overlap the ratio would be 2.
The floor is the drive alone beside an unrelated copy of as many bytes: neither waits for the other,
so what it loses is lost to the machine, which has to simulate the link.
"""

import ctypes
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python/support"))

import numpy as np
from fake_gpu import FakeGpu, libraries

import tensorferry as ferry
from benchmarks.harness import buffers, disk, report, timing
from benchmarks.harness.tasks import Work, Workspace

SIZE = buffers.GIB
ROUNDS = 5
CASES = {
    "read": (Work.READ, False),
    "overwrite": (Work.OVERWRITE, False),
    "overwrite and fsync": (Work.OVERWRITE, True),
}


class UnrelatedCopies:
    """Copies like the engine's, straight through the driver."""

    def __init__(self, array):
        self._array, self._staging = array, buffers.huge_buffer(64 * buffers.MIB)
        buffers.fill(self._staging)
        self._cuda, context = ctypes.CDLL(str(libraries() / "libcuda.so.1")), ctypes.c_void_p()
        self._stream = ctypes.c_void_p()
        self._call("cuInit", 0)
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuMemHostRegister_v2", self._staging.ctypes.data, self._staging.size, 1)
        self._call("cuStreamCreate", ctypes.byref(self._stream), 1)

    def _call(self, name, *arguments):
        words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        assert self._cuda[name](*words) == 0, name

    def beside(self, run, from_gpu):
        block = 4 * buffers.MIB
        for at in range(0, SIZE, block):
            host = self._staging.ctypes.data + at % self._staging.size
            device = self._array.address + at
            if from_gpu:
                self._call("cuMemcpyDtoHAsync_v2", host, device, block, self._stream)
            else:
                self._call("cuMemcpyHtoDAsync_v2", device, host, block, self._stream)
        run()
        self._call("cuStreamSynchronize", self._stream)


def measure(gpu, workspace, case, host, array, copies):
    work, syncs = CASES[case]
    task, engine = workspace.task(work), ferry.Engine(gds=False)

    def contender(memory, contents):
        def run():
            with ferry.File(task.path, "r+", engine=engine) as file:
                (file.write if work.writes else file.read)(memory).wait()
                if syncs:
                    file.sync()

        return workspace.contender(task, run, contents)

    def race(contenders, rounds):
        return timing.interleave(contenders, rounds=rounds, before_each=workspace.lead_in(task))

    drive = contender(host, host)
    link_seconds = statistics.median(each.seconds for each in race({0: drive}, 2)[0])
    gpu.set("bytes_per_s", int(SIZE / link_seconds))
    both = contender(array, np.frombuffer(gpu.contents(array.address, SIZE), np.uint8))
    floor = timing.Contender(
        lambda: copies.beside(drive.run, work.writes), drive.prepare, drive.finish
    )
    samples = race({"drive": drive, "both": both, "floor": floor}, ROUNDS)

    def slowdown(name):
        pairs = zip(samples["drive"], samples[name], strict=True)
        ratios = (each.seconds / max(alone.seconds, link_seconds) for alone, each in pairs)
        return f"{timing.Spread.of(ratios):.2f}"

    speeds = [f"{timing.gb_per_s(samples[name], SIZE).median:.2f}" for name in ("drive", "both")]
    return [case, f"{SIZE / link_seconds / 1e9:.2f}", *speeds, slowdown("both"), slowdown("floor")]


def main():
    gpu = FakeGpu()
    gpu.set("latency_us", 10)
    with disk.scratch_directory(Path(sys.argv[1]) if sys.argv[1:] else None) as directory:
        workspace = Workspace(directory, SIZE)
        memory = buffers.huge_buffer(SIZE), gpu.array(SIZE), UnrelatedCopies(gpu.array(SIZE))
        rows = [measure(gpu, workspace, case, *memory) for case in CASES]
    header = ["1 GiB", "Link, GB/s", "Drive alone, GB/s", "Both, GB/s", "Time, x the slower"]
    header.append("Floor")
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
