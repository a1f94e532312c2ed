"""Unchanged jobs under TENSORFERRY=1, beside the same jobs where tensorferry can't be imported."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import missing

import tensorferry as ferry

pytestmark = pytest.mark.timeout(600)
TORCH = {"torch.save", "torch.load"}
SAFETENSORS = {"safetensors.torch.save_file", "safetensors.safe_open"}
LIGHTNING = {f"lightning.fabric.utilities.cloud_io.{name}" for name in ("_atomic_save", "_load")}
DCP = {"torch.distributed.checkpoint._storage_utils._storage_setup"}
SERVED = {
    "trainer": TORCH | SAFETENSORS,
    "trainer with peft": TORCH | SAFETENSORS,
    "trainer on two ranks": TORCH | SAFETENSORS,
    "accelerate": TORCH | SAFETENSORS,
    "accelerate on two ranks": TORCH | SAFETENSORS,
    "lightning": LIGHTNING,
    "lightning on two ranks": LIGHTNING,
    "transformers": SAFETENSORS,
    "peft": SAFETENSORS,
    "diffusers": SAFETENSORS,
    "diffusers with pickles": TORCH,
    "dcp on two ranks": DCP,
    "shards on two ranks": DCP,
}


def run_jobs(folder, source, switch):
    prelude = "" if switch == "1" else "sys.modules['tensorferry'] = None"
    code = f"import runpy, sys; {prelude}\nrunpy.run_module('switch_jobs', run_name='__main__')"
    variables = {
        "TENSORFERRY": switch,
        "PYTHONPATH": os.path.dirname(find_spec("switch_jobs").origin),
        "MPLCONFIGDIR": str(source),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", code, folder, source]
    child = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert child.returncode == 0 and "Traceback" not in child.stderr, child.stderr
    assert "does not know the layout" not in child.stderr


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Both runs resume from what was saved under the switch."""
    for package in ("accelerate", "deepspeed", "diffusers", "lightning", "peft", "transformers"):
        find_spec(package) or missing(package)
    ours, stock = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("stock")
    run_jobs(ours, ours, "1")
    run_jobs(stock, ours, "0")
    return ours, stock


@pytest.mark.parametrize("job", SERVED)
def test_same_losses_same_bits_and_files_that_load_without_us(job, folders):
    for rank in range(2 if "two ranks" in job else 1):
        ours, stock = (json.loads((each / f"{job}.{rank}.json").read_text()) for each in folders)
        assert ours == stock
        whole, resumed = ours["whole"], ours["resumed"]
        assert resumed["weights"] == whole["weights"]
        assert resumed["losses"] == whole["losses"][-len(resumed["losses"]) :]

    lines = (folders[0] / f"{job}.log").read_text().splitlines()
    assert {line.split()[1][:-1] for line in lines if line.startswith("served")} == SERVED[job]
    report = ferry.verify(folders[0] / job / "whole")
    assert report.checksummed == report.items > 0


def test_deepspeed_gets_the_adapter(folders):
    owners = [(each / "deepspeed").read_text().partition(".")[0] for each in folders]
    assert owners == ["tensorferry", "deepspeed"]
