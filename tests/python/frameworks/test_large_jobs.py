"""The frameworks save a large optimizer state, and resume from it, within the memory limit."""

import json

import pytest
from support import require, run_python

require("torch")
MOST_MIB = require("large_jobs").LIMIT_MIB + 64
STATE_MIB = 128


def rises(folder, jobs, **variables):
    """By job, the MiB of anonymous memory that saving and resuming added."""
    for framework in ("accelerate", "lightning", "transformers"):
        require(framework)
    code = "import sys, large_jobs; large_jobs.main(*sys.argv[1:])"
    child = run_python(code, folder, STATE_MIB, *jobs, HF_HUB_DISABLE_TELEMETRY="1", **variables)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.slow
def test_without_the_switch(tmp_path):
    jobs = ["Trainer:offload", "plug-in:offload", "background:AdamW"]
    found = rises(tmp_path, jobs, TENSORFERRY="0")
    found["background:AdamW"]["saving"] -= STATE_MIB // 2  # Its snapshot of the weights.
    assert all(each["saving"] <= MOST_MIB for each in found.values()), found
    assert all(found[job]["resuming"] <= MOST_MIB for job in jobs[1:]), found
    assert found["Trainer:offload"]["resuming"] > MOST_MIB, "torch.load's copy went unnoticed"


@pytest.mark.slow
def test_under_the_switch(tmp_path):
    jobs = ["Trainer:AdamW", "accelerate:offload", "Lightning:AdamW"]
    found = rises(tmp_path, jobs, TENSORFERRY="1")
    assert all(max(each.values()) <= MOST_MIB for each in found.values()), found
