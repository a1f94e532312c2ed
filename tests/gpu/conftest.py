"""Tests with torch's CUDA tensors. They run on a real GPU, the simulated one, or the CPU."""

import contextlib
import sys
import threading
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python/support"))

from fake_gpu import FakeGpu

import tensorferry as ferry

FAKE = pytest.StashKey[FakeGpu]()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "simulated", "cpu"], default="cuda")


def pytest_configure(config):
    if config.option.device == "simulated":
        config.stash[FAKE] = FakeGpu()  # Before torch brings in the real cuFile.
        import fake_torch

        fake_torch.install(config.stash[FAKE])
        fake_torch.allow_backward()
    import torch

    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("CUDA is missing: torch finds no GPU")


@pytest.fixture(autouse=True)
def gpu(request):
    """The simulated driver, or None."""
    fake = request.config.stash.get(FAKE, None)
    if fake:
        fake.reset()
    yield fake
    assert not fake or fake.take_misuse() == ""


@pytest.fixture(scope="session")
def device(request):
    import torch

    return torch.device("cpu" if request.config.option.device == "cpu" else "cuda:0")


@pytest.fixture(scope="session")
def other_device(device):
    """Another GPU, if there is one."""
    import torch

    is_gpu = device.type == "cuda"
    return torch.device("cuda", torch.cuda.device_count() - 1) if is_gpu else device


@pytest.fixture(params=[False, None], ids=["staged", "gds-if-active"])
def engine(request):
    if request.param is None:
        with contextlib.suppress(OSError):
            ferry.Engine(gds=True).close()  # Asks for GPUDirect, for the whole process.
    with ferry.Engine(gds=request.param) as engine:
        yield engine


@pytest.fixture
def side_stream(device):
    """Makes a new stream the current one. It does not follow the default stream."""
    import torch

    if device.type == "cpu":
        yield
    else:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
        torch.cuda.synchronize(device)


@pytest.fixture
def copy_late(gpu, device):
    """Queue target.copy_(source) on the current stream, behind a long kernel."""
    import torch

    def queue(target, source):
        if gpu:
            stream = torch.cuda.current_stream(device).cuda_stream
            gpu.stall(device.index, stream)
            gpu.launch_copy(stream, target.data_ptr(), source.data_ptr(), source.nbytes)
            threading.Timer(0.1, gpu.resume).start()
            return
        if device.type == "cuda":
            torch.cuda._sleep(500_000_000)
        target.copy_(source)

    return queue
