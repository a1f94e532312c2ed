"""Saves to paths that are not a plain file in a writable folder."""

import contextlib
import errno
import io
import logging
import os
import signal
import subprocess
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fork_server import in_forked_process
from mounts import formatted, mounted, needs_root
from restricted import in_place_warnings
from saves import KINDS, edition_of, ours, tensors, torch
from support import MIB, fork

import tensorferry as ferry
from tensorferry._formats.safetensors.writer import write_tensors

NOBODY = 65534
FILES = {name: kind for name, kind in KINDS.items() if name != "dcp"}
# Those that treat a path as torch.save does.
FOLLOWING = {
    "zip": ours.save,
    "legacy": lambda *arguments: ours.save(*arguments, _use_new_zipfile_serialization=False),
    "async": lambda *arguments: ours.async_save(*arguments).result(),
    "async.safetensors": lambda *arguments: ours.async_save(*arguments).result(),
}


def load(path):
    if path.suffix == ".safetensors":
        return edition_of(ours.load_file(path))
    return edition_of(ours.load(path, weights_only=False))


def prepare(tmp_path):
    os.environ["FERRY_TEST_SWAP_DIR"] = str(tmp_path)
    logging.getLogger("tensorferry").disabled = True


def assert_all_save_in_place(path, because):
    inode, names = os.stat(path).st_ino, os.listdir(os.path.dirname(path))
    with in_place_warnings() as warned:
        for edition, (name, kind) in enumerate(FILES.items()):
            kind.save(str(path), edition)
            with pytest.raises(OSError, match=f"cannot be replaced atomically, because {because}"):
                kind.save(str(path), -1, atomic=True)
            assert kind.load(str(path)) == edition, name
    assert os.stat(path).st_ino == inode
    [message] = warned
    assert because in message
    return names


@pytest.mark.usefixtures("may_mount")
@in_forked_process
def test_a_bind_mounted_file(tmp_path):
    prepare(tmp_path)
    (tmp_path / "volume").write_bytes(b"old")
    with mounted(tmp_path / "folder", "mount", "-t", "tmpfs", "tmpfs") as folder:
        for path in (folder / "other_device", tmp_path / "same_device"):
            path.touch()
            subprocess.run(["mount", "--bind", tmp_path / "volume", path], check=True)
            try:
                names = assert_all_save_in_place(path, "it is a mount point")
            finally:
                subprocess.run(["umount", path], check=True)
            assert os.listdir(path.parent) == names


@pytest.mark.usefixtures("may_mount")
@in_forked_process
def test_an_append_only_folder(tmp_path):
    prepare(tmp_path)
    with formatted(tmp_path, "ext4", 16) as folder:
        (folder / "file").write_bytes(b"old")
        subprocess.run(["chattr", "+a", folder], check=True)
        names = assert_all_save_in_place(folder / "file", "its directory is append-only")
        assert os.listdir(folder) == names


@pytest.fixture
def shared_folder():
    needs_root()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def as_nobody(tmp_path, shared_folder, work):
    prepare(shared_folder)
    for name, kind in FILES.items():  # That user may not be able to import anything.
        kind.save(str(tmp_path / name), 0)
        kind.load(str(tmp_path / name))
    for name, save in FOLLOWING.items():
        save(tensors(0), tmp_path / name)

    def drop_and_work():
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        work()

    fork(drop_and_work)()


@pytest.mark.parametrize(
    ("mode", "because"),
    [(0o755, "no file can be made beside it"), (0o1777, "it is another user's")],
)
@in_forked_process
def test_a_writable_file_in_roots_folder(tmp_path, shared_folder, mode, because):
    (folder := shared_folder / "roots").mkdir()
    (path := folder / "file").write_bytes(b"old")
    (link := folder / "link").symlink_to(shared_folder / "blob")
    for each in (path, shared_folder / "blob"):
        each.write_bytes(b"old")
        each.chmod(0o666)
    folder.chmod(mode)

    def work():
        assert_all_save_in_place(path, because)
        with pytest.raises(PermissionError):
            ours.save_file(tensors(1), link)

    as_nobody(tmp_path, shared_folder, work)
    assert sorted(os.listdir(folder)) == ["file", "link"]
    assert link.is_symlink() and link.read_bytes() == b"old"


@in_forked_process
def test_a_save_that_could_write_nothing_does_not_warn(tmp_path, shared_folder):
    shared_folder.chmod(0o1777)
    (link := shared_folder / "roots").symlink_to("nowhere")

    def work():
        with in_place_warnings() as warned:
            for name in ("whole", "writer"):
                with pytest.raises(PermissionError):
                    FILES[name].save(link, 1)
        assert warned == []

    as_nobody(tmp_path, shared_folder, work)


@in_forked_process
def test_in_place_needs_neither_dev_nor_proc(tmp_path, shared_folder):
    def work():
        os.chroot(shared_folder)
        for name in ("whole", "writer", "numpy", "safetensors", "zip"):
            FILES[name].save("/file", 1, atomic=False)
            assert FILES[name].load("/file") == 1

    for name in ("numpy", "safetensors", "zip"):  # Nothing can be imported there.
        FILES[name].save(tmp_path / name, 0)
        FILES[name].load(tmp_path / name)
    fork(work)()


@pytest.mark.usefixtures("may_mount")
@in_forked_process
def test_room_for_only_one_copy_names_the_way_out(tmp_path):
    with mounted(tmp_path / "small", "mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs") as folder:
        for name in ("whole", "writer", "safetensors", "zip"):
            (save, load), path = FILES[name], folder / "file"
            save(path, 1, atomic=False)
            with pytest.raises(OSError, match=r"beside the old file.*in place.*No space left"):
                save(path, 2)
            assert (load(path), os.listdir(folder)) == (1, ["file"])


@in_forked_process
def test_a_read_only_file_is_refused_as_torch_refuses_it(tmp_path, shared_folder):
    def work():
        for name, save in FOLLOWING.items():
            path, link = shared_folder / name, shared_folder / f"to_{name}"
            save(tensors(1), path)
            path.chmod(0o444)
            link.symlink_to(path)
            for spelling in (path, link):
                with pytest.raises(PermissionError, match=name):
                    save(tensors(2), spelling)
            assert load(path) == 1
        ours.save_file(tensors(2), path)  # Its original renames over such a file.
        assert load(path) == 2

    as_nobody(tmp_path, shared_folder, work)


@pytest.mark.parametrize("spelling", ["/proc/self/fd", "/dev/fd", "link"])
@in_forked_process
def test_a_descriptor(tmp_path, spelling):
    prepare(tmp_path)
    with open(tmp_path / "file", "w+b") as named, tempfile.TemporaryFile(dir=tmp_path) as unnamed:
        fd = (unnamed if spelling == "/dev/fd" else named).fileno()
        path = Path(spelling, str(fd))
        if spelling == "link":  # As /dev/stdout is.
            (path := tmp_path / "link").symlink_to(f"/proc/self/fd/{fd}")
        os.write(fd, b"old")
        with in_place_warnings() as warned:
            for edition, (name, kind) in enumerate(FILES.items()):
                kind.save(str(path), edition)
                with pytest.raises(OSError, match="names an open descriptor"):
                    kind.save(str(path), -1, atomic=True)
                assert kind.load(f"/proc/self/fd/{fd}") == edition, name
        assert warned and path.is_symlink()
        with in_place_warnings():
            assert ours.async_save(tensors(1), path).done()  # The descriptor may now be closed.


@pytest.mark.parametrize("name", FOLLOWING)
def test_a_links_target_is_replaced_atomically(tmp_path, name):
    (tmp_path / "volume").mkdir()
    target, link = tmp_path / "volume" / name, tmp_path / f"last.{name}"
    (tmp_path / "volume" / "middle").symlink_to(name)
    link.symlink_to("volume/middle")
    FOLLOWING[name](tensors(1), link)  # It dangles.
    target.chmod(0o640)
    with target.open("rb") as reader:
        old = reader.read()
        FOLLOWING[name](tensors(2), link)
        assert os.pread(reader.fileno(), len(old) + 1, 0) == old
    assert (link.is_symlink(), load(target), target.stat().st_mode & 0o777) == (True, 2, 0o640)
    assert sorted(os.listdir(target.parent)) == sorted([name, "middle"])

    (loop := tmp_path / f"loop.{name}").symlink_to(f"loop.{name}")
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ELOOP):
        FOLLOWING[name](tensors(2), loop)


def test_async_save_goes_where_the_link_led_when_it_was_called(tmp_path):
    (link := tmp_path / "last.pt").symlink_to("first.pt")
    futures = [
        ours.async_save(tensors(1), tmp_path / "first.pt"),
        ours.async_save(tensors(2), link),
    ]
    link.unlink()
    link.symlink_to("second.pt")
    assert [future.result() for future in futures] == [None, None]
    assert (load(tmp_path / "first.pt"), link.exists()) == (2, False)


@pytest.mark.parametrize("atomic", [None, True, False])
@pytest.mark.parametrize("name", sorted(FILES.keys() - {"zip", "async"}))
def test_the_others_replace_the_link(tmp_path, name, atomic):
    (blob := tmp_path / "blob").write_bytes(b"shared")
    (link := tmp_path / "link").symlink_to(blob)
    FILES[name].save(str(link), 1, atomic=atomic)
    assert (link.is_symlink(), FILES[name].load(str(link))) == (False, 1)
    assert blob.read_bytes() == b"shared"


@pytest.mark.parametrize("kind", ["pipe", "FIFO", "device"])
@in_forked_process
def test_only_ft_save_streams_to_devices_and_pipes(tmp_path, kind):
    prepare(tmp_path)
    reading, writing = os.pipe()
    os.mkfifo(tmp_path / "FIFO")
    target = {"pipe": f"/proc/self/fd/{writing}", "FIFO": tmp_path / "FIFO", "device": os.devnull}
    (link := tmp_path / "link").symlink_to(target[kind])
    for name, (save, _) in FILES.items():
        for atomic in (True,) if name == "zip" else (None, False):
            with pytest.raises(OSError, match=r"pipe|FIFO|device") as caught:
                save(str(link), 1, atomic=atomic)
            assert caught.value.errno == errno.EINVAL

    def read_all():
        with open(reading if kind == "pipe" else target[kind], "rb") as stream:
            return stream.read()

    with ThreadPoolExecutor() as pool:
        received = pool.submit(read_all)
        ours.save(tensors(1), link)
        os.close(writing)
    assert link.is_symlink()
    assert kind == "device" or edition_of(torch.load(io.BytesIO(received.result()))) == 1


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_a_stream_that_fails_is_named_with_its_cause(path, count):
    os.mkfifo(path)
    reader = threading.Thread(target=lambda: path.open("rb").close())
    reader.start()
    with pytest.raises(BrokenPipeError, match=path.name):
        ours.save([Calls(reader.join), torch.ones(count)], path)


@pytest.mark.parametrize("name", FILES)
def test_an_open_empty_file_gets_the_checkpoint(tmp_path, name):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file, in_place_warnings() as warned:
        FILES[name].save(file.name, 1)
        (tmp_path / "copy").write_bytes(file.read())
    assert (FILES[name].load(str(tmp_path / "copy")), warned) == (1, [])


def test_an_open_temporary_file_is_written_at_full_speed(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file, ferry.Engine(direct=True) as engine:
        ferry.write(file.name, memoryview(ferry.empty(4 * MIB))[:-1], engine=engine)
        stats = engine.stats()
        assert len(file.read()) == 4 * MIB - 1
    assert (stats["cached_bytes"], stats["zero_copy_bytes"] > 3 * MIB) == (0, True)


def test_an_empty_file_that_only_another_process_has_open(path):
    with path.open("w+b") as file:
        fork(lambda: (file.close(), ours.save(tensors(1), path)))()
        assert edition_of(torch.load(io.BytesIO(file.read()))) == 1


class Calls:
    """Calls a function while it is pickled, which in the legacy format is during the writing."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


def test_an_empty_file_that_nobody_has_open_is_replaced_atomically(path):
    path.touch()
    die = Calls(lambda: os.kill(os.getpid(), signal.SIGKILL))
    inode = path.stat().st_ino
    fork(lambda: FOLLOWING["legacy"](["a" * (80 << 20), die], path))(-signal.SIGKILL)
    assert path.stat().st_size == 0
    ours.save(tensors(1), path)
    assert (load(path), path.stat().st_ino == inode) == (1, False)


@pytest.mark.parametrize("old", [b"", b"old"])
def test_two_processes_that_save_to_an_open_file_do_not_mix(path, old):
    path.write_bytes(old)
    rival = Calls(lambda: fork(lambda: ours.save(tensors(2), path))())
    with path.open("r+b") as file, in_place_warnings():
        FOLLOWING["legacy"]([rival, tensors(1)], path)
        assert edition_of(torch.load(io.BytesIO(file.read()), weights_only=False)[1]) == 1
    assert load(path) == 2


def test_ft_save_to_a_file_that_is_open_for_writing(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file, in_place_warnings() as warned:
        for edition in (1, 2):
            ours.save(tensors(edition), file.name)
            file.seek(0)
            assert edition_of(torch.load(io.BytesIO(file.read()))) == edition
    assert len(warned) == 1


def test_saves_by_other_threads_do_not_count_as_having_it_open(tmp_path):
    def save_often(edition):
        for _ in range(60):
            ours.save({"edition": edition}, tmp_path / "file")

    with in_place_warnings() as warned, ThreadPoolExecutor() as pool:
        list(pool.map(save_often, range(3)))
    assert warned == []


@pytest.mark.parametrize("inner_is_atomic", [False, True])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_save_that_interrupts_one_in_place_is_kept(path, resumes, inner_is_atomic):
    """As a signal handler's does, which then returns or exits."""
    with contextlib.suppress(SystemExit), ferry.Writer(path, atomic=False) as outer:
        outer.write(b"a" * (40 << 20))
        ferry.write(path, b"b" * (1 << 20), atomic=inner_is_atomic)
        if not resumes:
            raise SystemExit
        outer.write(b"a" * 1000)
    assert path.read_bytes() == b"b" * (1 << 20)


@pytest.mark.parametrize("name", ["writer", "zip", "safetensors"])
def test_a_save_in_place_that_interrupts_one_to_an_open_empty_file_is_kept(path, name):
    def interrupt():
        if not done:
            done.append(ferry.write(path, b"b" * 5000, atomic=False))

    done, state = [], {str(n): torch.ones(70_001) for n in range(3)}
    with path.open("w+b"):
        if name == "writer":
            with ferry.Writer(path, buffer_size="64K") as outer:
                outer.write(state["0"])
                interrupt()
                outer.write(state["1"][::2])
        else:
            save = ours.save if name == "zip" else ours.save_file
            save(state, path, progress=lambda done, total: done < total and interrupt())
    assert path.read_bytes() == b"b" * 5000


def test_an_empty_file_is_empty_again_after_a_failure(path):
    with path.open("w+b"), pytest.raises(ZeroDivisionError), ferry.Writer(path) as out:
        out.write(bytes(40 << 20))
        assert path.stat().st_size > 0
        raise ZeroDivisionError
    assert path.stat().st_size == 0


@pytest.mark.parametrize("name", KINDS)
def test_atomic_false_writes_in_place_silently(tmp_path, name):
    (save, load), path = KINDS[name], tmp_path / name
    save(str(path), 1)
    with open(path / ".metadata" if name == "dcp" else path, "rb") as old:
        with in_place_warnings() as warned:
            save(str(path), 2, atomic=False)
        assert (os.fstat(old.fileno()).st_nlink, warned) == (1, [])
    with pytest.raises(TypeError, match="atomic must be None, True or False"):
        save(str(path), 3, atomic="yes")
    assert load(str(path)) == 2


def test_save_model_takes_atomic(path):
    path.write_bytes(b"old")
    inode = path.stat().st_ino
    ours.save_model(torch.nn.Linear(2, 2), path, atomic=False)
    assert (path.stat().st_ino, set(ours.load_file(path))) == (inode, {"weight", "bias"})


@in_forked_process
def test_in_place_the_source_may_map_the_file(tmp_path):
    os.environ["TMPDIR"] = str(tmp_path)
    ours.save(tensors(1), path := tmp_path / "file")
    inode, mapped = path.stat().st_ino, torch.load(path, mmap=True)
    ours.save(mapped, path, atomic=False)
    assert (load(path), path.stat().st_ino, os.listdir(tmp_path)) == (1, inode, ["file"])


def test_in_place_what_cannot_be_pickled_costs_nothing(path):
    ours.save(tensors(1), path)
    with pytest.raises(TypeError, match="pickle"):
        ours.save((each for each in ()), path, atomic=False)
    assert load(path) == 1


def test_in_place_a_bad_source_costs_nothing(path):
    path.write_bytes(b"old")
    (freed := torch.ones(3)).untyped_storage().resize_(0)
    for source in (123, "text", np.array([None]), torch.empty(3, device="meta"), freed):
        with pytest.raises((TypeError, ValueError)):
            ferry.write(path, source, atomic=False)
        with pytest.raises((TypeError, ValueError)):
            ours.save_file({"good": torch.ones(3), "bad": source}, path, atomic=False)
        assert path.read_bytes() == b"old"


def test_a_tensor_that_changes_after_its_checksum_was_written(path):
    versions = iter([b"one", b"two"])
    with pytest.raises(RuntimeError, match="'a' changed while"):
        write_tensors(path, [("a", "U8", [3])], lambda _: [[next(versions)]], atomic=False)
    assert not path.exists()


def test_the_warning_comes_before_the_bytes(path):
    """A save that is killed would never give it."""
    path.write_bytes(b"old")
    with path.open("rb") as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ferry.Writer(f"/proc/self/fd/{file.fileno()}") as out:
            assert len(caught) == 1
            out.write(b"new")
        counts = []
        with path.open("r+b"):
            ours.save(tensors(1), path, progress=lambda *_: counts.append(len(caught)))
    assert set(counts) == {2}


def test_a_warning_that_is_raised_does_not_cost_the_checkpoint(path):
    path.write_bytes(b"old")
    with path.open("r+b"), warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        ours.save(tensors(1), path)
    assert load(path) == 1


def test_atomic_true_refuses_what_torch_writes(path):
    for target, mode in [
        (io.BytesIO(), contextlib.nullcontext),
        (path, torch.serialization.skip_data),
    ]:
        with mode(), pytest.raises(ValueError, match="atomically"):
            ours.save(tensors(1), target, atomic=True)
    assert not path.exists()
