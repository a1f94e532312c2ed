"""Make the same seeded calls on DeepNVMe and on tensorferry, and compare all that they leave.

Usage: deepspeed_differential.py DIRECTORY. The calls are those that DeepNVMe gets right.
"""

import inspect
import os
import random
import re
import sys
from pathlib import Path

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder, PinMemoryBuilder

import tensorferry.deepspeed

SEEDS, CALLS = 24, 100
DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]
GETTERS = ["block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism"]


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class Player:
    """Its choices depend on the seed alone. `log` gets everything that a caller can observe."""

    def __init__(self, aio, pins, folder, seed):
        self.random = rng = random.Random(seed)
        self.aio, self.pins, self.folder, self.log = aio, pins.pin_handle(), folder, []
        self.threads = rng.choice([1, 1, 2, 4])
        self.settings = [rng.choice([4096, 65536, 1 << 20]), rng.choice([2, 8, 128])]
        self.settings += [rng.random() < 0.5, rng.random() < 0.5]
        self.handle = aio.aio_handle(*self.settings, self.threads) if seed else aio.aio_handle()
        self.threads = self.threads if seed else 1
        self.unit = 4096 * self.threads
        self.sizes = {}  # Of each file, once all that is pending has finished.
        self.settled = {}  # The same, as of the last wait.
        self.pending = 0
        self.touched = set()  # Files that pending operations name.
        self.tensors, self.descriptors = [], []
        self.pool = self.pins.new_cpu_locked_tensor(16 * self.unit, torch.empty(0).byte())
        self.pool.copy_(self.noise(self.pool.numel()))
        folder.mkdir()

    def noise(self, size):
        return torch.frombuffer(bytearray(self.random.randbytes(size)), dtype=torch.uint8)

    def call(self, owner, name, *arguments, **keywords):
        result = getattr(owner, name)(*arguments, **keywords)
        self.log.append((name, type(result), result))

    def tensor(self, size, *, direct=False):
        """`direct` is for the calls that hand DeepNVMe's kernel the caller's own memory."""
        rng, dtype = self.random, self.random.choice(DTYPES)
        kind = "locked" if direct else rng.choice(["locked", "pool", "pool", "plain", "strided"])
        # Slices of the pool overlap, and DeepNVMe orders those only if it has one thread.
        if kind == "pool" and self.threads == 1:
            start = rng.randrange(0, self.pool.numel() - size + 1, 4096)
            tensor = self.pool[start : start + size].view(dtype)
        elif kind in ("locked", "pool"):
            example = torch.empty(0, dtype=dtype)
            tensor = self.handle.new_cpu_locked_tensor(size // dtype.itemsize, example)
            self.log.append((tensor.dtype, tensor.shape, tensor.data_ptr() % 4096))
            tensor.view(torch.uint8).copy_(self.noise(size))
        else:
            tensor = self.noise(size).view(dtype).clone()
            tensor = tensor.view(8, -1).t() if kind == "strided" else tensor
        self.call(rng.choice([self.handle, self.pins]), "is_pinned", buffer=tensor)
        self.tensors.append(tensor)
        return tensor

    def transfer(self):
        rng = self.random
        name = rng.choice("abcd")
        if self.threads > 1 and name in self.touched:
            self.wait()  # Its threads are in order only among themselves.
        path, size = str(self.folder / name), self.sizes.get(name, 0)
        verb = "read" if size and rng.random() < 0.5 else "write"
        form = rng.choice(["async", "async", "async", "sync", "p", "fd", "whole", "module"])
        if form in ("whole", "module"):
            self.wait()  # DeepNVMe runs these at once, ahead of what is queued.
            length, offset = size if verb == "read" else rng.randint(1, 8) * self.unit, 0
        elif verb == "read":
            # It checks a file's size when the read is queued.
            size = self.settled.get(name, 0)
            if not size:
                return
            length = rng.randint(1, size // self.unit) * self.unit
            offset = rng.randrange(0, size - length + 1, self.unit)
        else:
            length, offset = rng.randint(1, 8) * self.unit, rng.randint(0, 8) * self.unit
        if verb == "write":
            self.sizes[name] = max(size, offset + length)
        tensor = self.tensor(length, direct=form in ("whole", "module"))

        is_async = form in ("async", "fd") or (form == "p" and rng.random() < 0.5)
        if form == "module":
            self.call(self.aio, f"aio_{verb}", tensor, path, *self.settings, False)
        elif form == "whole":
            self.call(self.handle, verb, buffer=tensor, filename=path, validate=False)
        elif form == "p":
            keywords = {"validate": False, "async": is_async, "file_offset": offset}
            self.call(self.handle, f"p{verb}", tensor, path, **keywords)
        elif form == "fd" and verb == "write":
            self.descriptors.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o640))
            self.call(
                self.handle, "async_pwrite", tensor, fd=self.descriptors[-1], file_offset=offset
            )
        else:
            self.call(
                self.handle, f"{'async' if is_async else 'sync'}_p{verb}", tensor, path, offset
            )

        if verb == "write" and not self.handle.is_pinned(tensor):
            tensor.zero_()
        if is_async:
            self.pending += 1
            self.touched.add(name)
        else:
            self.pending = 0
            self.look()

    def wait(self):
        if self.pending:
            self.call(self.handle, "wait")
            self.pending = 0
        self.look()

    def look(self):
        for tensor in self.tensors:
            self.log.append(("tensor", raw(tensor)))
            if tensor.untyped_storage().data_ptr() != self.pool.data_ptr():
                self.call(self.handle, "free_cpu_locked_tensor", tensor=tensor)
        while self.descriptors:
            os.close(self.descriptors.pop())
        for path in sorted(self.folder.iterdir()):
            self.log.append((path.name, path.stat().st_mode, path.read_bytes()))
        self.tensors.clear()
        self.touched.clear()
        self.settled = dict(self.sizes)

    def replace_or_delete(self):
        self.wait()
        name = self.random.choice("abcd")
        (self.folder / name).unlink(missing_ok=True)
        self.sizes[name] = size = self.random.randint(0, 4) * self.unit
        if size:
            (self.folder / name).write_bytes(self.random.randbytes(size))
        self.look()

    def play(self):
        for name in [*GETTERS, "alignment"]:
            self.call(self.handle, f"get_{name}")
        self.look()
        moves = [self.transfer, self.wait, self.replace_or_delete]
        for move in self.random.choices(moves, [20, 2, 1], k=CALLS):
            move()
        self.wait()
        for _ in range(2):
            self.call(self.pins, "free_cpu_locked_tensor_by_ptr", address=self.pool.data_ptr())
        return self.log


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def compare_signatures(theirs, ours):
    """pybind11 puts each overload's signature in the docstring."""
    assert public(theirs) == public(ours), public(theirs) ^ public(ours)
    for name in [*public(theirs), "__init__"]:
        first = re.search(r"\(self: [^,)]*(.*)\) ->", getattr(theirs, name).__doc__)[1]
        expected = re.findall(r", (\w+): [^,=]*(?:= (\w+))?", first)
        found = [
            (each.name.rstrip("_"), "" if each.default in (each.empty, None) else str(each.default))
            for each in list(inspect.signature(getattr(ours, name)).parameters.values())[1:]
            if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        assert found == expected, (name, found, expected)


def main():
    folder = Path(sys.argv[1])
    theirs = AsyncIOBuilder().load(), PinMemoryBuilder().load()
    tensorferry.deepspeed.install()
    ours = AsyncIOBuilder().load(), PinMemoryBuilder().load()
    assert [Path(module.__file__).suffix for module in theirs + ours] == [".so"] * 2 + [".py"] * 2

    assert public(theirs[0]) <= public(ours[0])
    compare_signatures(theirs[0].aio_handle, ours[0].aio_handle)
    compare_signatures(theirs[1].pin_handle, ours[1].pin_handle)
    called = set()
    for seed in range(SEEDS):
        expected = Player(*theirs, folder / f"theirs-{seed}", seed).play()
        found = Player(*ours, folder / f"ours-{seed}", seed).play()
        for place, (left, right) in enumerate(zip(expected, found, strict=True)):
            assert left == right, f"seed {seed}, entry {place}: {left!r:.200} != {right!r:.200}"
        called |= {entry[0] for entry in found}
    uncalled = public(theirs[0].aio_handle) - called - {"new_cpu_locked_tensor"}
    assert not uncalled, uncalled
    print(f"\n{SEEDS} sequences agree")


if __name__ == "__main__":
    main()
