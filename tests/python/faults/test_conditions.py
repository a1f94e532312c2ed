"""Every kind of work under the conditions that real machines impose. Each test is a process."""

import contextlib
import errno
import gc
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fork_server import in_forked_process
from kills import kill_while_saving
from mounts import formatted, mounted, needs_root
from saves import KINDS, NBYTES, assert_tidy, do_everything, patch_and_swap, torch
from support import (
    MIB,
    count_descriptors,
    deny_io_uring,
    fork,
    noise,
    run_python,
)

import tensorferry as ferry
from tensorferry._native import default_engine

NOBODY = 65534


def assert_each_is_refused(folder, error, edition, **options):
    """The folder holds an edition of each kind, and keeps it."""
    logging.getLogger("tensorferry").disabled = True
    for name, kind in KINDS.items():
        with pytest.raises(OSError) as caught:
            kind.save(str(folder / name), edition + 1, **options)
        assert caught.value.errno == error and str(folder) in str(caught.value), name
        del caught
    with pytest.raises(OSError, check=lambda caught: caught.errno == error):
        patch_and_swap(folder, edition)


def assert_all_hold(folder, edition):
    assert {kind.load(str(folder / name)) for name, kind in KINDS.items()} == {edition}
    assert_tidy(folder)


@pytest.mark.parametrize("file_system", ["ext4", "tmpfs"])
@pytest.mark.usefixtures("may_mount")
@in_forked_process
def test_a_full_disk(tmp_path, file_system):
    warnings.filterwarnings("ignore", ".*memory")
    in_memory = mounted(tmp_path / "mount", "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs")
    with in_memory if file_system == "tmpfs" else formatted(tmp_path, file_system, 32) as folder:
        do_everything(folder, 1)
        gc.collect()
        with tempfile.TemporaryFile(dir=folder, buffering=0) as ballast:
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
                while True:
                    os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), NBYTES // 4)
            assert_each_is_refused(folder, errno.ENOSPC, 1)
        assert_all_hold(folder, 1)
        do_everything(folder, 2)


@pytest.mark.usefixtures("may_mount")
@in_forked_process
def test_a_fuse_mount(tmp_path):
    (tmp_path / "backing").mkdir()
    with mounted(tmp_path / "mount", "bindfs", "-f", tmp_path / "backing") as folder:
        for edition in (1, 2):
            do_everything(folder, edition)
    assert_all_hold(tmp_path / "backing", 2)


@in_forked_process
def test_a_limit_on_the_size_of_files(tmp_path):
    do_everything(tmp_path, 1)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # As in a C program, which it would kill.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (NBYTES // 2, most))
    assert_each_is_refused(tmp_path, errno.EFBIG, 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    assert_all_hold(tmp_path, 1)


@in_forked_process
def test_few_descriptors(tmp_path):
    logging.getLogger("tensorferry").disabled = True
    do_everything(tmp_path, 1)
    gc.collect()
    gc.freeze()
    before, usual = count_descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)
    for name, (save, load) in KINDS.items():
        path, is_saved, limit = str(tmp_path / name), False, before - 1
        while not is_saved:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, usual[1]))
            try:
                save(path, 2)
                is_saved = True
            except OSError as error:
                assert error.errno == errno.EMFILE, name
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            assert load(path) == 1 + is_saved
            gc.collect()
            assert count_descriptors() == before
            limit += 1
        assert before < limit < before + 12, name
    assert_tidy(tmp_path)


@pytest.fixture
def shared_folder():
    """One that any user can reach."""
    needs_root()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


@in_forked_process
def test_an_unprivileged_user_with_no_locked_memory(tmp_path, shared_folder):
    do_everything(tmp_path, 1)  # That user may not be able to import anything.

    def as_nobody():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        do_everything(shared_folder, 1)
        for folder in (shared_folder, shared_folder / "dcp"):
            folder.chmod(0o500)
        assert_each_is_refused(shared_folder, errno.EACCES, 1, atomic=True)
        for name in KINDS.keys() - {"dcp"}:
            (shared_folder / name).chmod(0o400)
        assert_each_is_refused(shared_folder, errno.EACCES, 1)

    fork(as_nobody)()
    assert_all_hold(shared_folder, 1)


@in_forked_process
def test_io_uring_is_denied_to_a_child_whose_parent_had_it(tmp_path, backend):
    do_everything(tmp_path, 1)
    chosen = ferry.Engine(backend=backend)

    def without_io_uring():
        deny_io_uring(errno.EPERM)
        do_everything(tmp_path, 2)
        assert default_engine().backend == "aio"
        assert "uring" in default_engine().fallback_reason
        with pytest.raises(PermissionError) if backend == "uring" else contextlib.nullcontext():
            ferry.read(tmp_path / "whole", bytearray(1), engine=chosen)

    fork(without_io_uring)()


@in_forked_process
def test_a_storm_of_signals(tmp_path):
    heard = []
    signal.signal(signal.SIGALRM, lambda *_: heard.append(None))
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    for edition in range(3):
        do_everything(tmp_path, edition)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert len(heard) > 100


@pytest.mark.parametrize("name", KINDS)
@in_forked_process
def test_ctrl_c_at_any_moment(tmp_path, name):
    (save, load), path, chance = KINDS[name], str(tmp_path / name), random.Random(0)
    sys.unraisablehook = lambda report: None  # One that strikes a finalizer ends there.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    save(path, 0)
    start = time.monotonic()
    save(path, 0)
    edition, duration, interruptions = load(path), time.monotonic() - start, 0
    while interruptions < 15:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, duration))
            save(path, edition + 1)
            load(path)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interruptions += 1
        before, edition = edition, load(path)
        assert edition - before in (0, 1)
    save(path, 0)
    assert load(path) == 0
    assert_tidy(tmp_path)


@pytest.mark.parametrize("name", KINDS)
@in_forked_process
def test_sigkill_at_any_moment(tmp_path, name):
    kill_while_saving(tmp_path, name, 5)


class Examples(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder, self.inherited = folder, ferry.File(folder / "whole")

    def __len__(self):
        return len(KINDS)

    def __getitem__(self, index):
        name = list(KINDS)[index]
        assert self.inherited.read(ferry.empty(NBYTES)).wait() == NBYTES
        return KINDS[name].load(str(self.folder / name))


@in_forked_process
def test_data_loader_workers_are_forked_under_load(tmp_path):
    warnings.simplefilter("ignore")
    do_everything(tmp_path, 1)
    (busy := tmp_path / "busy").mkdir()
    stop, editions = threading.Event(), []

    def keep_saving():
        while not stop.is_set():
            do_everything(busy, len(editions))
            editions.append(None)

    loader = torch.utils.data.DataLoader(
        Examples(tmp_path), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    saving = ThreadPoolExecutor().submit(keep_saving)
    try:
        for _ in range(4):
            assert list(loader) == [1] * len(KINDS)
    finally:
        stop.set()
        saving.result()
    assert_all_hold(busy, len(editions) - 1)


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "1 / 0"])
def test_exit_with_requests_in_flight(backend, path, ending):
    code = f"""
        import random, sys, tensorferry as ferry
        data = random.Random(0).randbytes({8 * MIB})
        file, store = ferry.File(sys.argv[1], "w"), ferry.Store(sys.argv[2])
        for start in range(0, len(data), 100_001):
            file.write(data[start : start + 100_001], start)
            file.read(bytearray(1000), start)
            store.put(start, data[: start % 70_000])
            store.get(start, bytearray(start % 70_000))
        {ending}
        """
    child = run_python(code, path, path.parent, TENSORFERRY_BACKEND=backend)
    assert child.returncode == {"": 0, "sys.exit(3)": 3, "1 / 0": 1}[ending]
    assert child.stderr.count("Error") == (ending == "1 / 0")
    assert path.read_bytes() == noise(8 * MIB)
    assert os.listdir(path.parent) == [path.name]
