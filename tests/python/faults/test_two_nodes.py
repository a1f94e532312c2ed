"""Two hosts that share a folder, but not their locks or caches, write one file."""

import errno
import functools
import os

import pytest
from fork_server import in_forked_process
from mounts import mounted, two_nodes
from shared_writes import all_at_once, check_shared_writes, one_by_one
from support import MIB, noise, require

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("may_mount")
LONG_MEMORY = ["-o", "attr_timeout=100"]  # Of a file's size.


def in_one_request(path, records, engine):
    with ferry.File(path, "r+", engine=engine) as file:
        file.write_many(records, validate=True).wait()


@pytest.mark.parametrize("direct", [None, True, False])
@in_forked_process
def test_disjoint_ranges_are_exact(tmp_path, backend, direct):
    with two_nodes(tmp_path) as nodes, ferry.Engine(backend=backend, direct=direct) as engine:
        ways = [one_by_one, all_at_once, in_one_request, one_by_one]
        ways = [functools.partial(way, engine=engine) for way in ways]
        check_shared_writes(nodes, tmp_path / "backing", 24, ways)


@in_forked_process
def test_a_write_keeps_what_its_host_has_not_heard_of(tmp_path):
    data = noise(3 * MIB)
    with two_nodes(tmp_path, *LONG_MEMORY) as (first, second):
        # Partial blocks, whole ones, and one that is both: each seems to extend the file.
        for start, end in [(0, 100), (5000, 5001), (0, 8192), (100, MIB + 100)]:
            name = f"{start}-{end}"
            with ferry.File(first / name, "w") as file:
                assert file.size == 0
                (second / name).write_bytes(data[:start] + bytes(end - start) + data[end:])
                file.write(data[start:end], start).wait()
            assert (tmp_path / "backing" / name).read_bytes() == data


@in_forked_process
def test_a_failed_write_keeps_what_the_other_host_wrote(tmp_path):
    small = mounted(tmp_path / "backing", "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs")
    with small as backing, two_nodes(tmp_path, *LONG_MEMORY) as (first, second):
        with ferry.File(first / "file", "w") as file:
            (second / "file").write_bytes(noise(MIB))
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
                file.write(bytes(10_000), 2 * MIB).wait()
        assert (backing / "file").read_bytes() == noise(MIB)


@in_forked_process
def test_sizes_that_matter_are_fresh(tmp_path):
    def grown_unseen(name, mode):
        (first / name).touch()
        file = ferry.File(first / name, mode)
        assert file.size == 0
        (second / name).write_bytes(b"from the other host")
        return file

    with two_nodes(tmp_path, *LONG_MEMORY) as (first, second):
        with grown_unseen("read", "r") as file:
            file.read(found := bytearray(4)).wait()
            assert found == b"from"
        with grown_unseen("measured", "r+") as file:
            assert file.size == 19
        grown_unseen("emptied", "r").close()
        ferry.File(first / "emptied", "w").close()
    assert os.path.getsize(tmp_path / "backing" / "emptied") == 0


@in_forked_process
def test_the_bulk_of_a_write_stays_direct(tmp_path):
    source = memoryview(ferry.empty(4 * MIB))[100:-100]
    source[:] = noise(len(source))
    with two_nodes(tmp_path) as (first, _), ferry.Engine() as engine:
        with ferry.File(first / "file", "w", engine=engine) as file:
            file.write(source, 100)
        stats = engine.stats()
    assert (stats["zero_copy_bytes"], stats["cached_bytes"]) == (4 * MIB - 8192, 0)
    assert (tmp_path / "backing" / "file").read_bytes() == bytes(100) + source


@in_forked_process
def test_deepspeed_handles_share_a_file(tmp_path):
    torch, adapter = require("torch"), require("tensorferry.deepspeed._async_io")

    def by_handle(path, records):
        handle = adapter.aio_handle()
        for data, offset in records:
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            handle.async_pwrite(tensor, str(path), offset)
        assert handle.wait() == len(records)

    with two_nodes(tmp_path) as nodes:
        check_shared_writes(nodes, tmp_path / "backing", 24, [by_handle])
