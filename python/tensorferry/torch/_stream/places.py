"""Where changed weights live: unnamed files in the swap directories.

Not the store, which moves only whole values: rows and experts are read at any offset.
"""

from __future__ import annotations

import os
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from ..._formats.contents import Block
from ..._io.memory import PAGE
from ..._io.window import Window
from ..._native import File
from .blocks import CheckedBlock, OpenFile


class Place(CheckedBlock):
    """It is free again when no source refers to it."""

    def __init__(self, block: Block, file: OpenFile, freed: deque[Block]) -> None:
        super().__init__(block, file)
        self._freed = freed

    def start_writing(self, offset: int, memory: Tensor, window: Window) -> None:
        window.add(map(self.file.file.write, [memory], [self.offset + offset]))

    def __del__(self) -> None:
        if hasattr(self, "_freed"):  # Ctrl-C may have ended __init__.
            self._freed.append(self._block)


class Places:
    def __init__(self, folders: Sequence[str], sizes: Iterable[int]) -> None:
        """Room for weights of these sizes is taken now, so that a lack of it shows now."""
        self._files = {file: OpenFile(file) for file in map(_unnamed_file, folders)}
        self._ends = dict.fromkeys(self._files, 0)
        self._free = [self._new_block(size) for size in sizes]
        self._freed: deque[Block] = deque()  # Any thread may add to it, at any moment.
        for file, end in self._ends.items():
            if end:
                os.posix_fallocate(file._fileno(), 0, end)

    def allocate(self, nbytes: int) -> Place:
        while self._freed:
            self._free.append(self._freed.pop())
        fitting = [block for block in self._free if block.size >= nbytes]
        if fitting:
            self._free.remove(block := min(fitting, key=lambda each: each.size))
        else:
            block = self._new_block(nbytes)
        return Place(block, self._files[block.file], self._freed)

    def _new_block(self, nbytes: int) -> Block:
        file = min(self._ends, key=self._ends.__getitem__)
        block = Block(file, self._ends[file], nbytes + -nbytes % PAGE, None, "a changed weight")
        self._ends[file] += block.size
        return block


def _unnamed_file(folder: str) -> File:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as unnamed:
        return File(f"/proc/self/fd/{unnamed.fileno()}", "r+")
