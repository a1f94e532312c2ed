"""Writers that share a file, each with the records that lie between the others'."""

import threading
from concurrent.futures import ThreadPoolExecutor

from support import noise

import tensorferry as ferry

RECORD_SIZES = [1001, 70_001, 300_001]
RECORDS = 12


def one_by_one(path, records, engine=None):
    with ferry.File(path, "r+", create=True, engine=engine) as file:
        for data, offset in records:
            file.write(data, offset).wait()


def all_at_once(path, records, engine=None):
    with ferry.File(path, "r+", create=True, engine=engine) as file:
        for data, offset in reversed(records):
            file.write(data, offset)


def check_shared_writes(views, backing, rounds, ways=(one_by_one, all_at_once)):
    """`views` holds each writer's way to the folder `backing`. They extend, then overwrite."""
    start = threading.Barrier(len(views), timeout=30)

    def write_share(write, index, name, data, size):
        offsets = range(index * size, len(data), len(views) * size)
        start.wait()
        write(views[index] / name, [(data[at : at + size], at) for at in offsets])

    with ThreadPoolExecutor(len(views)) as pool:
        for number in range(rounds):
            size, name = RECORD_SIZES[number % len(RECORD_SIZES)], f"shared-{number}"
            (backing / name).touch()
            for seed in range(2):
                data, write = noise(RECORDS * size, seed), ways[(number + seed) % len(ways)]
                shares = [
                    pool.submit(write_share, write, index, name, data, size)
                    for index in range(len(views))
                ]
                for share in shares:
                    share.result()
                is_exact = (backing / name).read_bytes() == data
                assert is_exact, f"{write} lost bytes of {size}-byte records in round {number}"
            (backing / name).unlink()
