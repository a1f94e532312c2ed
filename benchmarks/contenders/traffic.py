"""A step's reads and writes with none of its work, to show what the drive alone costs."""

from collections import deque
from pathlib import Path

import tensorferry as ferry
from benchmarks.harness import buffers, disk
from benchmarks.harness.buffers import MIB

_BLOCK, _DEPTH = 8 * MIB, 8


class Traffic:
    """Reads go over what is written, and are mixed evenly with the writes, as an update's are."""

    def __init__(self, path: Path, read: int, written: int) -> None:
        self._path, self._file = path, ferry.File(path, "r+", create=True)
        buffers.fill(memory := buffers.huge_buffer(_DEPTH * _BLOCK))
        self._memory = memory.reshape(_DEPTH, _BLOCK)
        self._blocks = -(-written // _BLOCK)
        self._move(reads=0)
        self._reads = -(-read // _BLOCK)

    def run(self) -> None:
        self._move(self._reads)

    def _move(self, reads: int) -> None:
        blocks, half = self._blocks, self._blocks // 2
        moves = [(at / blocks, True, at) for at in range(blocks)]
        moves += [(at / reads, False, (at + half) % blocks) for at in range(reads)]
        requests: deque[ferry.Request] = deque()
        for number, (_, is_write, block) in enumerate(sorted(moves)):
            if len(requests) == _DEPTH:
                requests.popleft().wait()
            move = self._file.write if is_write else self._file.read
            requests.append(move(self._memory[number % _DEPTH], block * _BLOCK))
        for request in requests:
            request.wait()
        disk.fsync(self._path)
