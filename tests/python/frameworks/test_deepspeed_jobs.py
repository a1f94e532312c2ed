"""DeepSpeed's own jobs and tools, unchanged. Under the switch they have no compiler."""

import json
import shutil
import sys

import pytest
from deepspeed_support import (
    COMPILE_TIMEOUT,
    HERE,
    OLD_RELEASE,
    old_release,
    run,
    run_code,
    run_jobs,
    scripts,
    switched_on,
)
from support import MIB, missing, require

torch = require("torch")
pytestmark = pytest.mark.timeout(360)  # A launch starts several interpreters.

# Each job on NVMe, the same job in memory, and the swap folders that it must fill.
ZERO3 = {
    "optimizer": ("memory", ["optimizer"]),
    "pipelined": ("memory", ["optimizer"]),
    "parameters": ("memory", ["bfloat16params"]),
    "both": ("memory", ["optimizer", "bfloat16params"]),
    "resume": ("memory_no_bias", ["optimizer"]),
}
COMMON = ["memory", "memory_no_bias", *ZERO3, "default_checkpoint", "fast_checkpoint"]
ALSO_ON_DEEPNVME = ["both_768", "resume_768", "fast_checkpoint_torch_pins"]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    yield run_jobs(COMMON + ALSO_ON_DEEPNVME, folder, switched_on(folder))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    yield run_jobs(COMMON, folder, switched_on(folder), ranks=2)
    shutil.rmtree(folder)


@pytest.fixture(params=["one_rank", "two_ranks"])
def launch(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def deepnvme_builds():
    if not shutil.which("c++"):
        missing("a C++ compiler, for DeepNVMe")


def outcome(rank, job):
    assert "error" not in rank[job], rank[job]["trace"]
    return rank[job]


def check_zero3(rank, job):
    baseline, folders = ZERO3[job]
    losses = outcome(rank, job)["losses"]
    assert losses == outcome(rank, baseline)["losses"]
    assert len(set(losses)) == 4
    assert all(rank[job][folder] > 3 * MIB for folder in folders)


@pytest.mark.parametrize("job", ZERO3)
def test_losses_equal_those_without_nvme(launch, job):
    for rank in launch:
        assert rank["loader"].startswith("tensorferry")
        check_zero3(rank, job)


def test_fast_checkpoint_engine_saves_what_the_default_one_does(launch):
    for rank in launch:
        assert outcome(rank, "fast_checkpoint")["engine"] == "FastCheckpointEngine"
        assert outcome(rank, "default_checkpoint")["engine"] == "TorchCheckpointEngine"
        assert rank["fast_checkpoint"]["tensors"] > 20
        assert rank["fast_checkpoint"]["state"] == rank["default_checkpoint"]["state"]


@pytest.mark.timeout(COMPILE_TIMEOUT)
def test_random_calls_agree_with_deepnvme(deepnvme_builds, tmp_path):
    script = [sys.executable, HERE / "deepspeed_differential.py", tmp_path]
    assert "sequences agree" in run(script, tmp_path, {}, COMPILE_TIMEOUT)


@pytest.mark.timeout(COMPILE_TIMEOUT)
def test_jobs_end_as_they_do_on_deepnvme(deepnvme_builds, one_rank, tmp_path):
    (theirs,) = run_jobs(ALSO_ON_DEEPNVME, tmp_path, {}, timeout=COMPILE_TIMEOUT)
    (ours,) = one_rank
    assert theirs["loader"].startswith("deepspeed")
    for job in ("both_768", "resume_768"):
        assert outcome(ours, job) == outcome(theirs, job)
    # With torch's pinning, the fast engine needs a GPU, and fails before it loads any op.
    ours, theirs = ours["fast_checkpoint_torch_pins"], theirs["fast_checkpoint_torch_pins"]
    assert (ours.get("in"), ours.get("error")) == (theirs.get("in"), theirs.get("error"))
    assert ours.get("in") == (None if torch.cuda.is_available() else "_setup_for_aio")


def test_fast_file_writer_under_torch_save(tmp_path):
    code = """
        import itertools, torch
        from deepspeed.io import FastFileWriter, FastFileWriterConfig, PyFileWriter
        from deepspeed.ops.op_builder import AsyncIOBuilder

        def save(state, writer, zipped):
            torch.save(state, writer, _use_new_zipfile_serialization=zipped)
            writer.close()

        torch.manual_seed(0)
        state = {"big": torch.randn(731, 731), "odd": torch.randn(4097).bfloat16()}
        for double, zipped, threads in itertools.product([False, True], [False, True], [1, 3]):
            handle = AsyncIOBuilder().load().aio_handle(1024, 2, False, True, threads)
            # Halves that are a multiple of 512 bytes and not of a page.
            pinned = handle.new_cpu_locked_tensor(threads * 1024 * 101, torch.empty(0).byte())
            name = f"{double}-{zipped}-{threads}.pt"
            save(state, FastFileWriter(name, FastFileWriterConfig(handle, pinned, double)), zipped)
            save(state, PyFileWriter("plain.pt"), zipped)
            loaded = torch.load(name, weights_only=zipped)
            assert all(torch.equal(loaded[key], state[key]) for key in state)
            assert open(name, "rb").read() == open("plain.pt", "rb").read(), name
        """
    run_code(code, tmp_path, switched_on(tmp_path))
    assert len(list(tmp_path.glob("*-*.pt"))) == 8


def test_the_fast_file_writers_own_save_uses_our_checksums(tmp_path):
    code = """
        import pytest, torch, zipfile, zlib
        from deepspeed.io import FastFileWriter, FastFileWriterConfig, zip_plan
        from deepspeed.ops.op_builder import AsyncIOBuilder

        ours = AsyncIOBuilder().load()
        assert zip_plan._fast_crc() is ours
        handle = ours.aio_handle()
        pinned = handle.new_cpu_locked_tensor(3 << 20, torch.empty(0).byte())
        state = {"big": torch.randn(1731, 731), "odd": torch.randn(4097).bfloat16()}
        writer = FastFileWriter("saved.pt", FastFileWriterConfig(handle, pinned))
        writer.save(state)
        writer.close()
        assert zipfile.ZipFile("saved.pt").testzip() is None
        torch.testing.assert_close(torch.load("saved.pt"), state, rtol=0, atol=0)

        source, copy = torch.arange(200).byte(), torch.zeros(200).byte()
        expected = zlib.crc32(bytes(range(200)), 7)
        assert ours.copy_crc32(dst=copy, src=source, crc=7, nt=True) == expected
        assert ours.crc32(data=copy, crc=7) == expected and ours.crc32(copy[:0], 7) == 7
        with pytest.raises(ValueError, match="199 bytes"):
            ours.copy_crc32(copy[1:], source)
        """
    run_code(code, tmp_path, switched_on(tmp_path))


def test_ds_io(tmp_path):
    """DeepNVMe refuses this size, which three threads can't share."""
    command = [scripts(tmp_path) / "ds_io", "--folder", tmp_path, "--io_size", "1000003"]
    output = run([*command, "--io_parallel", "3", "--validate"], tmp_path, switched_on(tmp_path))
    assert "E2E Write Speed" in output
    assert [file.stat().st_size for file in tmp_path.glob("_aio_write*")] == [1000003]


def test_ds_nvme_tune(tmp_path):
    sweep = {"block_size": ["4M"], "queue_depth": [64], "io_parallel": [2]}
    sweep |= {"sequential_requests": [False], "single_submit": [False]}
    (tmp_path / "sweep.json").write_text(json.dumps(sweep))
    command = [scripts(tmp_path) / "ds_nvme_tune", "--nvme_dir", tmp_path, "--io_size", "8M"]
    output = run([*command, "--sweep_config", "sweep.json"], tmp_path, switched_on(tmp_path))
    assert "Best performance" in output
    advice = json.JSONDecoder().raw_decode(output, output.rindex('{\n   "aio"'))[0]["aio"]
    assert (advice["block_size"], advice["queue_depth"]) == (4 * MIB, 64)


@pytest.mark.timeout(660)
def test_the_release_before_file_offset(tmp_path):
    variables = switched_on(tmp_path) | {"PYTHONPATH": str(old_release())}
    jobs = ["memory", "optimizer", "pipelined", "both"]
    (rank,) = run_jobs(["pretend_to_pin", *jobs], tmp_path, variables)
    assert (rank["version"], rank["loader"].partition(".")[0]) == (OLD_RELEASE, "tensorferry")
    for job in jobs[1:]:
        check_zero3(rank, job)
