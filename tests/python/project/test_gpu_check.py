"""scripts/test-gpu, the check for real GPUs, rehearsed on the simulated driver."""

import os
import re
import subprocess
import sys

import pytest
from fake_gpu import ROOT
from support import require


def check(folder, **variables):
    """The exit status, and each step's result."""
    report = folder / "report.md"
    command = [ROOT / "scripts/test-gpu", "--simulated", "--report", report, folder]
    status = subprocess.run(command, env=os.environ | variables, capture_output=True).returncode
    assert list(folder.iterdir()) == [report]
    text = report.read_text()
    print(text)
    return status, dict(re.findall(r"^\| (.+) \| (.+) \| \d+ \|$", text, re.M))


@pytest.mark.timeout(600)
def test_every_step_passes_without_liburing(tmp_path):
    require("torch")
    options = "-DFERRY_URING=OFF -DFERRY_ISAL=OFF"
    status, steps = check(tmp_path, FERRY_TEST_PYTHON=sys.executable, CMAKE_ARGS=options)
    assert (status, set(steps.values())) == (0, {"passed"})
    assert {"Build", "bench, GPUDirect", "Benchmark"} < set(steps)


def test_a_failing_step_does_not_stop_the_later_ones(tmp_path):
    status, steps = check(tmp_path, FERRY_TEST_PYTHON="false")
    assert status == 1
    assert steps["Machine"] == steps["Benchmark"] == "FAILED with status 1"
