"""Any address, length and offset works, in the order submitted."""

import os

import pytest
from support import GIB, KIB, MIB, fork, noise

import tensorferry as ferry


@pytest.mark.parametrize("size", [0, 1, 511, 4097, 28_824_000])
def test_odd_address_gives_exact_size_and_contents(engine, path, size):
    source = memoryview(noise(size + 1))[1:]
    ferry.write(path, source, engine=engine, validate=True)
    guarded = bytearray(b"\xaa" * (size + 2))
    into = memoryview(guarded)[1:-1]

    assert ferry.read(path, into, engine=engine, validate=True) is into
    assert guarded == b"\xaa" + source + b"\xaa"
    assert path.read_bytes() == source


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096, 70_001])
@pytest.mark.parametrize("size", [1, 4096, 70_001])
def test_write_changes_only_its_own_bytes(engine, path, offset, size):
    before, patch = noise(100_000), noise(size, seed=1)
    path.write_bytes(before)
    with ferry.File(path, "r+", engine=engine) as file:
        assert file.write(patch, offset).wait() == size
        assert file.size == max(len(before), offset + size)
    assert path.read_bytes() == before[:offset] + patch + before[offset + size :]


def test_offsets_past_4_gib(engine, path):
    data, offset = noise(10_000), 4 * GIB - 5_001
    with ferry.File(path, "w", engine=engine) as file:
        file.write(data, offset).wait()
    assert path.stat().st_size == offset + len(data)
    into = ferry.read(path, bytearray(10_003), offset=offset - 3, engine=engine)
    assert into == bytes(3) + data


@pytest.mark.slow
def test_last_byte_of_4_gib_and_one_arrives(path):
    size = 4 * GIB + 1
    marks = {0: 1, 2 * GIB - 1: 2, 2 * GIB: 3, 4 * GIB - 1: 4, 4 * GIB: 5}
    buffer = ferry.empty(size)
    for position, mark in marks.items():
        buffer[position] = mark
    ferry.write(path, buffer, durable=False)
    assert path.stat().st_size == size

    for position in marks:
        buffer[position] = 0
    with ferry.File(path) as file:
        assert file.read(buffer).wait() == size
    assert {position: buffer[position] for position in marks} == marks
    with path.open("rb") as plain:
        assert os.pread(plain.fileno(), 9, size - 2) == bytes([4, 5])


def test_overlapping_requests_take_effect_in_order(engine, path):
    seen = [bytearray(300_001) for _ in range(20)]
    with ferry.File(path, "w", engine=engine) as file:
        for value, into in enumerate(seen):
            file.write(bytes([value]) * len(into), 7)
            file.read(into, 7)
    assert seen == [bytes([value]) * 300_001 for value in range(20)]


def test_batches_take_any_iterable_in_any_order(engine, path):
    data = noise(2000 * 1001)
    offsets = range(1999 * 1001, -1, -1001)
    pieces = [[bytearray(1001), offset] for offset in offsets]
    with ferry.File(path, "w", engine=engine) as file:
        written = file.write_many(((data[o : o + 1001], o) for o in offsets), validate=True)
        assert written.wait() == len(data)
        assert file.read_many(pieces, validate=True).wait() == len(data)
        assert file.read_many([]).wait() == file.write_many([]).wait() == 0
    assert b"".join(into for into, _ in reversed(pieces)) == data == path.read_bytes()


def test_later_item_of_a_batch_wins(engine, path):
    with ferry.File(path, "w", engine=engine) as file:
        file.write_many([(b"cccc", 4), (b"aaaaaa", 0), (b"b", 1)])
    assert path.read_bytes() == b"abaaaacc"


def test_processes_write_adjacent_unaligned_records(backend, path):
    writers, records = 4, [noise(70_001, seed) for seed in range(16)]

    def write_share(first):
        engine = ferry.Engine(backend=backend, direct=True)
        with ferry.File(path, "r+", create=True, engine=engine) as file:
            for index in range(first, len(records), writers):
                file.write(records[index], index * 70_001)

    for join in [fork(lambda first=first: write_share(first)) for first in range(writers)]:
        join()
    assert path.read_bytes() == b"".join(records)


def test_modes(path):
    with ferry.File(path, "r+", create=True) as file:
        file.write(b"first")
    with ferry.File(path, "r+", create=True) as file:
        file.write(source=b"F", offset=0)
        file.sync()
    assert path.read_bytes() == b"First"
    with ferry.File(path, "w") as file:
        assert (file.size, file.closed) == (0, False)
    assert file.closed
    file.close()


def test_reads_see_what_ordinary_writes_left_in_the_page_cache(engine, path):
    data = noise(MIB + KIB)
    path.write_bytes(data)
    assert ferry.read(path, ferry.empty(len(data)), engine=engine)[:] == data


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path])
def test_paths_need_not_be_utf8(tmp_path, spell):
    path = spell(tmp_path / os.fsdecode(b"caf\xe9"))
    with pytest.raises(FileNotFoundError) as caught:
        ferry.File(path)
    assert caught.value.filename == os.fspath(path)
    ferry.write(path, b"ok")
    assert os.listdir(os.fsencode(tmp_path)) == [b"caf\xe9"]
    with pytest.raises(EOFError, match="caf"):
        ferry.read(path, bytearray(3))
