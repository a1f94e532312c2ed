import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from fork_server import start as start_fork_server
from mounts import needs_mounts
from support import BACKENDS, missing

import tensorferry as ferry

HERE = Path(__file__).resolve().parent


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # torch's threads spin while they wait for each other, which is ruinous on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Keeps the user's saved settings out, also in processes that drop our variables.
    os.environ["XDG_CONFIG_HOME"] = os.devnull
    os.environ.pop("TENSORFERRY_SETTINGS", None)
    config.addinivalue_line("markers", "slow: moves gigabytes; leave out with -m 'not slow'")
    # /tmp is often in memory, and the tests need a file system with direct I/O.
    if config.option.basetemp is None:
        parent = Path(os.environ.get("FERRY_TEST_DIR") or HERE.parents[1] / "build")
        parent.mkdir(parents=True, exist_ok=True)
        config.option.basetemp = base = tempfile.mkdtemp(prefix="pytest-", dir=parent)
        config.add_cleanup(lambda: shutil.rmtree(base, ignore_errors=True))


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    try:
        ferry.Engine(backend=request.param).close()
    except OSError as error:
        missing(f"the {request.param} backend: {error}")
    return request.param


@pytest.fixture
def engine(backend):
    with ferry.Engine(backend=backend) as engine:
        yield engine


@pytest.fixture
def may_mount():
    needs_mounts("mkfs.ext4", "bindfs")


def _compile(name, tmp_path_factory):
    compiler = shutil.which(os.environ.get("CC", "cc")) or missing("a C compiler")
    library = tmp_path_factory.mktemp(name) / f"{name}.so"
    source = HERE / f"support/{name}.c"
    command = [compiler, "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", library, source]
    subprocess.run([*command, "-ldl"], check=True)
    return library


@pytest.fixture(scope="session")
def faulty_device_library(tmp_path_factory):
    return _compile("faulty_device", tmp_path_factory)


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    start_fork_server(_compile("system_calls", tmp_path_factory))


@pytest.fixture
def switch(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_DEEPSPEED", "0")  # That could not be undone.
    ferry.install()
    yield
    ferry.uninstall()
