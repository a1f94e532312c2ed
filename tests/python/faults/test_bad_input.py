"""Each mistake raises the documented error, and the file stays usable."""

import errno
import io
import os

import pytest
from support import is_borrowed

import tensorferry as ferry


@pytest.fixture
def file(path):
    path.write_bytes(b"0123456789")
    with ferry.File(path, "r+") as file:
        yield file
    assert path.read_bytes() == b"0123456789"


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_missing_file(path, mode):
    with pytest.raises(FileNotFoundError) as caught:
        ferry.File(path, mode)
    error = caught.value
    assert (error.errno, error.filename, error.offset) == (errno.ENOENT, str(path), None)
    assert not path.exists()


@pytest.mark.parametrize(
    "use",
    [
        ferry.File,
        lambda path: ferry.File(path, "w"),
        lambda path: ferry.read(path, bytearray(1)),
        lambda path: ferry.write(path, b"x"),
    ],
)
def test_directory_and_fifo(tmp_path, path, use):
    with pytest.raises(IsADirectoryError) as caught:
        use(tmp_path)
    assert caught.value.filename == str(tmp_path)
    os.mkfifo(path)
    with pytest.raises(OSError, match="FIFO"):
        use(path)
    assert path.is_fifo()


def test_bad_paths(tmp_path):
    with pytest.raises(ValueError, match="null"):
        ferry.write(f"{tmp_path}/a\0b", b"x")
    with pytest.raises(TypeError):
        ferry.File(3)
    with pytest.raises(FileNotFoundError):
        ferry.write(tmp_path / "missing" / "a", b"x")
    with pytest.raises(OSError) as caught:
        ferry.write(tmp_path / ("a" * 5000), b"x")
    assert caught.value.errno == errno.ENAMETOOLONG
    assert os.listdir(tmp_path) == []


def test_bad_ways_to_open_leave_the_file_alone(file, path):
    with pytest.raises(ValueError, match="mode"):
        ferry.File(path, "a")
    with pytest.raises(ValueError, match="create"):
        ferry.File(path, "r", create=True)
    with pytest.raises(TypeError, match="engine"):
        ferry.File(path, "w", engine="uring")


@pytest.mark.parametrize(("size", "offset"), [(12345, 0), (12345, 7), (12345, 1 << 40)])
def test_reading_past_the_end_gives_both_sizes(file, path, size, offset):
    with pytest.raises(EOFError) as caught:
        file.read(bytearray(size), offset).wait()
    message = str(caught.value)
    assert str(path) in message
    assert {"10", "12345"} <= set(message.replace(",", " ").replace(":", " ").split())


@pytest.mark.parametrize("into", [b"abc", memoryview(bytearray(3)).toreadonly()])
def test_read_only_destination(file, into):
    with pytest.raises(TypeError, match="read-only"):
        file.read(into)


@pytest.mark.parametrize("memory", ["text", 3, None, [1, 2]])
def test_object_without_memory(file, path, memory):
    with pytest.raises(TypeError, match=f"DLPack, not {type(memory).__name__}"):
        file.write(memory)
    with pytest.raises(TypeError, match="DLPack"):
        ferry.write(path, memory)


@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.parametrize(
    ("offset", "error"),
    [(n, ValueError) for n in (-1, 2**62, 2**63 - 1, 2**64 - 1, 2**64, 2**70, -(2**70))]
    + [(value, TypeError) for value in (1.0, "1", None, True)],
)
def test_bad_offset(file, verb, offset, error):
    memory = bytearray(2)
    with pytest.raises(error, match="offset"):
        getattr(file, verb)(memory, offset)
    with pytest.raises(error, match="offset"):
        getattr(file, f"{verb}_many")([(memory, 0), (memory, offset)])
    assert not is_borrowed(memory)


@pytest.mark.parametrize("item", [b"ab", (b"a",), (b"a", 0, 0), None])
def test_bad_batch_item_starts_nothing(file, item):
    with pytest.raises(TypeError, match="item 1"):
        file.write_many([(b"x", 0), item])


def test_closed_file(file):
    file.close()
    for use in [
        lambda: file.read(bytearray(1)),
        lambda: file.write(b"x"),
        lambda: file.read_many([]),
        lambda: file.write_many([]),
        lambda: file.size,
        file.sync,
        file.__enter__,
    ]:
        with pytest.raises(ValueError, match="closed file"):
            use()


def test_file_closed_while_its_arguments_are_read(file):
    def pairs():
        yield b"x", 0
        file.close()

    with pytest.raises(ValueError, match="closed file"):
        file.write_many(pairs())


def test_write_to_a_read_only_file(file, path):
    with ferry.File(path) as reader, pytest.raises(io.UnsupportedOperation, match="writing"):
        reader.write(b"x")


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (float("nan"), ValueError), (-(10**400), ValueError), ("1", TypeError)],
    ids=["negative", "nan", "huge", "text"],
)
def test_bad_timeout(file, timeout, error):
    request = file.read(bytearray(1))
    with pytest.raises(error):
        request.wait(timeout)
    assert request.wait(float("inf")) == request.wait(2**70) == 1


@pytest.mark.parametrize("knob", ["block_size", "queue_depth", "threads", "staging_bytes"])
@pytest.mark.parametrize(
    ("value", "errors"),
    [(n, ValueError) for n in (0, -1, 2**40, 2**64 + 4096, 2**70)]
    + [(value, TypeError) for value in (4096.0, True, b"4096")]
    + [("lots", (TypeError, ValueError))],
)
def test_absurd_number_for_a_knob(knob, value, errors):
    with pytest.raises(errors, match=knob):
        ferry.Engine(**{knob: value})


@pytest.mark.parametrize(
    ("knob", "value", "error"),
    [
        ("block_size", 4097, ValueError),
        ("backend", "spdk", ValueError),
        ("backend", 1, TypeError),
        ("direct", "no", TypeError),
        ("single_submit", 2, TypeError),
        ("overlap_events", [], TypeError),
        ("blocksize", 4096, TypeError),
    ],
)
def test_other_bad_knobs(knob, value, error):
    with pytest.raises(error, match=knob):
        ferry.Engine(**{knob: value})


@pytest.mark.parametrize(
    ("size", "error"),
    [(-1, ValueError), (2**70, ValueError), (2**61, MemoryError), (1.5, TypeError)],
)
def test_bad_size_for_empty(size, error):
    with pytest.raises(error):
        ferry.empty(size)


def test_requests_come_only_from_files():
    with pytest.raises(TypeError):
        ferry.Request()
