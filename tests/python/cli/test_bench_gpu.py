import os

import fake_gpu
import pytest
from cli_support import SMALL, assert_refused, bench, run
from support import MIB


def simulated(**settings):
    """With `audit`, whatever a process leaves behind appears on stderr."""
    return os.environ | fake_gpu.variables(audit=True, **settings)


@pytest.mark.parametrize(("flag", "path"), [("--gpu", "staged"), ("--gds", "gds")])
def test_each_gpu_path_can_be_measured(tmp_path, flag, path):
    flags = [flag, "--size=8M", "--processes=2", "--validate"]
    report = bench(tmp_path, tmp_path, *flags, env=simulated())
    assert (report["workload"]["gpu"], report["workload"]["gds"]) == (True, path == "gds")
    for each in report["results"]:
        assert (each["path"], each["bytes_by_path"][path]) == (path, 16 * MIB)


@pytest.mark.parametrize("size", [1, 1_000_001])
def test_any_size_and_address(tmp_path, size):
    for flags in (["--gds"], ["--gpu", "--unaligned"], ["--gds", "--unaligned"]):
        report = bench(tmp_path, tmp_path, f"--size={size}", "--validate", *flags, env=simulated())
        assert [sum(each["bytes_by_path"].values()) for each in report["results"]] == [size, size]


@pytest.mark.parametrize("flag", ["--gpu", "--gds"])
def test_without_cuda(tmp_path, flag):
    (tmp_path / "libcuda.so.1").touch()  # Hides any real one.
    no_library = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    for environment in (no_library, simulated(devices=0)):
        assert_refused(run("bench", tmp_path, flag, env=environment), 1, "CUDA is missing")


@pytest.mark.parametrize(
    ("flags", "settings", "phrase"),
    [
        ("--gpu --processes=3", {}, "3 processes need a GPU each, and CUDA has 2"),
        ("--gpu", {"memory": 1000}, "CUDA_ERROR_OUT_OF_MEMORY"),
        ("--gds", {"gds": fake_gpu.COMPAT}, "compatibility mode"),
        ("--gds --size=4M", {"gds": fake_gpu.NO_FILE_SYSTEM}, "cannot use GPUDirect"),
        ("--gds --size=4M --validate", {"corrupts": True}, "validation failed"),
    ],
)
def test_failures_are_named(tmp_path, flags, settings, phrase):
    result = run("bench", tmp_path, *SMALL, *flags.split(), env=simulated(**settings))
    assert_refused(result, 1, phrase)
    assert not list(tmp_path.iterdir())
