"""Hosts whose locks don't meet save to one path, and each removes only its own leftovers."""

import ctypes
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fork_server import in_forked_process
from mounts import two_nodes
from saves import KINDS, dcp, load_dcp, our_dcp, save_dcp, tensors
from support import eventually, fork

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("may_mount")
NEW_HOST_NAMESPACE = 0x4000000


def become_another_host():
    assert ctypes.CDLL(None).unshare(NEW_HOST_NAMESPACE) == 0
    socket.sethostname("another-host")


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def names_in(folder):
    return {name for name in os.listdir(folder) if not name.startswith(".fuse_hidden")}


@in_forked_process
def test_open_writers_keep_their_own_files(tmp_path):
    backing, seen = tmp_path / "backing", []
    with two_nodes(tmp_path) as nodes:
        for _ in range(3):
            writers = [ferry.Writer(node / "file") for node in nodes]
            seen += names_in(backing) - {"file"}
            for number, writer in enumerate(writers):
                writer.write(b"node %d" % number)
                writer.close()
                assert (backing / "file").read_bytes() == b"node %d" % number
    assert len(set(seen)) == len(seen) == 6
    assert os.listdir(backing) == ["file"]


@pytest.mark.parametrize("name", ["whole", "safetensors", "zip", "dcp"])
@in_forked_process
def test_racing_saves_all_succeed_and_leave_one_whole_checkpoint(tmp_path, name):
    save, load = KINDS[name]
    with two_nodes(tmp_path, "-o", "attr_timeout=0") as nodes, ThreadPoolExecutor() as pool:
        for first in range(0, 16, 2):
            list(pool.map(save, [str(node / name) for node in nodes], [first, first + 1]))
            assert load(str(tmp_path / "backing" / name)) in (first, first + 1)
    assert os.listdir(tmp_path / "backing") == [name]


@in_forked_process
def test_only_our_own_hosts_dead_writers_lose_their_files(tmp_path):
    backing = tmp_path / "backing"

    def leave(path, host=lambda: None):
        before = names_in(backing)
        fork(lambda: (host(), die(ferry.Writer(path))))(-signal.SIGKILL)
        [left] = names_in(backing) - before
        os.utime(backing / left, (0, 0))
        return left

    with two_nodes(tmp_path) as (here, there):
        theirs = leave(there / "file", become_another_host)
        alive = ferry.Writer(there / "file")
        [being_written] = names_in(backing) - {theirs}
        os.utime(backing / being_written, (0, 0))
        leave(here / "another file")
        # As from before a reboot, when only its age can tell.
        start, _, rest = being_written.removeprefix(".tensorferry-").split("-", 2)
        old, recent = (backing / f".tensorferry-{start}-{boot}-{rest}" for boot in (1, 2))
        old.touch()
        recent.touch()
        os.utime(old, (0, 0))

        ferry.write(here / "file", b"new")
        assert names_in(backing) == {"file", theirs, being_written, recent.name}
        alive.close()


@in_forked_process
def test_a_dcp_save_spares_the_files_of_one_on_another_node(tmp_path):
    with two_nodes(tmp_path) as (here, there):

        class Overtaken(our_dcp.Writer):
            def finish(self, metadata, results):
                save_dcp(there / "dcp", 1)
                super().finish(metadata, results)

        dcp.save(tensors(2), storage_writer=Overtaken(here / "dcp"), no_dist=True)
    assert load_dcp(tmp_path / "backing" / "dcp") == 2
    assert len(os.listdir(tmp_path / "backing" / "dcp")) == 2


@in_forked_process
def test_a_dcp_save_removes_only_its_own_hosts_leftovers(tmp_path):
    backing = tmp_path / "backing" / "dcp"

    def crash_in(method, folder, host=lambda: None):
        def save():
            host()
            setattr(our_dcp.Writer, method, die)
            save_dcp(folder, -1)

        before = names_in(backing)
        fork(save)(-signal.SIGKILL)
        return names_in(backing) - before

    with two_nodes(tmp_path) as (here, there):
        fork(lambda: save_dcp(here / "dcp", 1))()
        checkpoint = names_in(backing)
        theirs = crash_in("finish", there / "dcp", become_another_host)
        ours = crash_in("finish", here / "dcp")
        assert len(theirs) == len(ours) == 1
        for name in theirs:
            os.utime(backing / name, (0, 0))
        crash_in("write_data", here / "dcp")
        eventually(lambda: names_in(backing) == checkpoint | theirs)
        assert load_dcp(backing) == 1
