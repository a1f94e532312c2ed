"""A whole-file write leaves the old file or the new one."""

import errno
import mmap
import os
import signal
import stat
import threading

import pytest
from support import MIB, fork, in_new_process, is_borrowed, noise

import tensorferry as ferry


@in_new_process
def test_permissions_are_the_old_files_or_the_umasks(path):
    os.umask(0o022)
    ferry.write(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    path.chmod(0o640)
    ferry.write(path, b"newer")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_symlink_is_replaced_and_not_followed(tmp_path, path):
    target = tmp_path / "blob"
    target.write_bytes(b"shared")
    path.symlink_to(target)
    ferry.write(path, b"mine")
    assert not path.is_symlink()
    assert (path.read_bytes(), target.read_bytes()) == (b"mine", b"shared")


def test_source_may_map_the_file_that_it_replaces(path):
    data = noise(MIB)
    path.write_bytes(data)
    with path.open("rb") as old, mmap.mmap(old.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        ferry.write(path, memoryview(mapping)[4096:])
    assert path.read_bytes() == data[4096:]


@in_new_process
def test_durable_false_skips_the_fsyncs(device, path):
    ferry.write(path, b"quick", durable=False)
    assert (device.fsyncs, path.read_bytes()) == (0, b"quick")
    ferry.write(path, b"safe")
    assert device.fsyncs == 2  # The file and its directory.


@pytest.mark.parametrize("fault", ["errno", "fsync_errno"])
@in_new_process
def test_full_disk_leaves_the_old_file(device, path, fault):
    path.write_bytes(b"old")
    setattr(device, fault, errno.ENOSPC)
    with pytest.raises(OSError) as caught:
        ferry.write(path, bytes(MIB))
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


@in_new_process
def test_ctrl_c_leaves_the_old_file(device, path):
    def release_and_interrupt(*_):
        device.stalled = False
        raise KeyboardInterrupt

    def press_ctrl_c():
        device.wait_until_busy()
        os.kill(os.getpid(), signal.SIGINT)

    path.write_bytes(b"old")
    source = bytearray(8 * MIB)
    signal.signal(signal.SIGINT, release_and_interrupt)
    with device.stall(), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press_ctrl_c).start()
        ferry.write(path, source)
    assert not is_borrowed(source)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


@in_new_process
def test_kill_leaves_the_old_file(device, path):
    def die_while_writing():
        device.stalled = True
        threading.Thread(target=ferry.write, args=(path, bytes(8 * MIB))).start()
        device.wait_until_busy()
        os.kill(os.getpid(), signal.SIGKILL)

    path.write_bytes(b"old")
    fork(die_while_writing)(exit_code=-signal.SIGKILL)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_dropped_replacement_is_not_published(path):
    path.write_bytes(b"old")
    ferry._native.open_replacement(path).write(b"half").wait()
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")
