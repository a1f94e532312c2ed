"""Where the library's threads run, once OpenMP has pinned the program's own to one core."""

import contextlib
import ctypes.util
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, missing, require, run_python

ALL = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(ALL) < 2, reason="one processor can't be narrowed")

REPORT = """
before = sorted(os.sched_getaffinity(0))
engine = tensorferry.Engine(backend="threads")
assert sorted(os.sched_getaffinity(0)) == before
found = {name: affinities(f"ferry-{name}") for name in ("worker", "pread")}
print(json.dumps(found | {"caller": before}))
"""


def threads_after(code, *arguments, **variables):
    imports = "import ctypes, json, os, sys, tensorferry\nfrom test_affinity import affinities"
    child = run_python("\n".join([imports, code, REPORT]), *arguments, **variables)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def affinities(name):
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            if (task / "comm").read_text().strip() == name:
                found.append(sorted(os.sched_getaffinity(int(task.name))))
    return found


def affinity_during(work, name):
    """That of a thread which lives only as long as a call of `work`."""
    found = []
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(eventually, lambda: found.extend(affinities(name)) or found)
        while not watcher.done():
            work()
        watcher.result()
    return found[0]


def assert_workers_on(report, processors):
    assert report["worker"] == report["pread"] == [processors] * min(len(processors), 4)


def start_openmp(name):
    library = ctypes.util.find_library(name) or missing(f"lib{name}")
    return f"ctypes.CDLL({library!r}).omp_get_num_places()"


def test_every_kind_of_thread_leaves_the_core_that_torch_is_bound_to(tmp_path):
    require("torch")
    code = f"""
        import os, sys
        from test_affinity import affinities, affinity_during
        import torch, tensorferry.optim, tensorferry.torch

        assert len(os.sched_getaffinity(0)) < {len(ALL)}
        torch.set_num_threads(2)
        weight = torch.nn.Parameter(torch.zeros(1 << 23))
        weight.grad = torch.ones(1 << 23)
        optimizer = tensorferry.optim.AdamW([weight], swap_dir=sys.argv[1])
        assert affinity_during(optimizer.step, "ferry-adamw") == {ALL}
        assert affinities("ferry-worker") == [{ALL}] * {min(len(ALL), 4)}

        def save():
            tensorferry.torch.async_save(dict(weight=weight), sys.argv[1] + "/saved.pt").result()

        assert affinity_during(save, "ferry-copy") == {ALL}
        """
    child = run_python(code, tmp_path, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("runtime", "variables"),
    [
        ("gomp", {"OMP_PROC_BIND": "true"}),
        ("gomp", {"OMP_PLACES": "threads"}),
        ("gomp", {"GOMP_CPU_AFFINITY": " ".join(map(str, reversed(ALL)))}),
        ("omp", {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}),
        ("omp", {"KMP_AFFINITY": "granularity=fine,compact"}),
    ],
)
def test_every_way_to_bind(runtime, variables):
    report = threads_after(start_openmp(runtime), **variables)
    assert len(report["caller"]) == 1
    assert_workers_on(report, ALL)


def test_a_second_copy_of_the_runtime_sees_only_the_core_that_the_first_left(tmp_path):
    ctypes.CDLL(ctypes.util.find_library("gomp"))
    with open("/proc/self/maps") as maps:
        original = next(line.split()[-1] for line in maps if "/libgomp" in line)
    copies = [shutil.copy(original, tmp_path / f"libgomp-{name}.so.1") for name in "ab"]
    code = "for path in sys.argv[1:]: ctypes.CDLL(path)"
    assert_workers_on(threads_after(code, *copies, OMP_PROC_BIND="true"), ALL)


@pytest.mark.parametrize("runtime", ["gomp", "omp"])
@pytest.mark.parametrize("when", ["before", "after", "without"])
def test_deliberate_pinning_holds(runtime, when):
    pin, start = f"os.sched_setaffinity(0, {ALL[-1:]})", start_openmp(runtime)
    steps = {"before": [pin, start], "after": [start, pin], "without": [pin]}[when]
    report = threads_after("\n".join(steps), OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert_workers_on(report, ALL[-1:])
