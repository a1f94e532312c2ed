"""What a folder could hold after a power cut, worked out from the calls that changed it.

A change to a file or to a folder's names is safe once that file or folder has been synced. Of the
others, any subset may be lost.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
from typing import NamedTuple

from support import Controls

calls = Controls("calls")


class Node:
    """A file or a folder. Inode numbers get reused, and these do not."""

    def __init__(self, before):
        self.before = before  # Bytes, or a dict of names and nodes.


class Event(NamedTuple):
    kind: str
    node: Node
    place: object = None  # An offset, a size or a name.
    value: object = None  # Bytes, or the node that a name leads to.


def read_tree(path):
    if path.is_dir():
        return tuple((each.name, read_tree(each)) for each in sorted(path.iterdir()))
    return path.read_bytes()


def write_tree(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for name, child in tree:
        write_tree(path / name, child)


class History:
    def __init__(self, folder, work):
        """Do the work, and record what it does to the folder."""
        self._nodes = {}
        self._root = self._adopt(folder)
        with tempfile.TemporaryFile("ab+") as log:
            calls.record_fd = log.fileno()
            try:
                work()
            finally:
                calls.record_fd = 0
            log.seek(0)
            self.events = list(self._parse(log))
        assert self._tree(self._root, self.events) == read_tree(folder), "a call went unrecorded"

    def outcomes(self):
        """Each tree that a cut could leave, and whether the work had returned by then."""
        seen = set()
        for cut in range(len(self.events) + 1):
            happened, has_returned = self.events[:cut], cut == len(self.events)
            last_sync = {each.node: at for at, each in enumerate(happened) if each.kind == "sync"}
            # What no name has ever led to can't show.
            visible = {each.value for each in happened if each.kind == "name"} | self._old_nodes
            unsafe = [
                at
                for at, each in enumerate(happened)
                if at > last_sync.get(each.node, -1) and each.node in visible
            ]
            for count in range(len(unsafe) + 1):
                for lost in itertools.combinations(unsafe, count):
                    kept = [each for at, each in enumerate(happened) if at not in lost]
                    outcome = self._tree(self._root, kept), has_returned
                    if outcome not in seen:
                        seen.add(outcome)
                        yield outcome

    def _adopt(self, path):
        is_folder = path.is_dir()
        before = (
            {p.name: self._adopt(p) for p in path.iterdir()} if is_folder else path.read_bytes()
        )
        node = self._nodes[os.stat(path).st_ino] = Node(before)
        self._old_nodes = set(self._nodes.values())
        return node

    def _parse(self, log):
        while line := log.readline():
            kind, *numbers = line.decode().split()
            inode, number, size = map(int, numbers)
            data = log.read(size)
            if kind in ("file", "folder"):
                self._nodes[inode] = Node(b"" if kind == "file" else {})
            elif node := self._nodes.get(inode):
                named = (os.fsdecode(data), self._nodes.get(number))
                yield Event(kind, node, *(named if kind == "name" else (number, data)))

    def _tree(self, node, events):
        own = [each for each in events if each.node is node and each.kind != "sync"]
        if isinstance(node.before, dict):
            names = node.before | {each.place: each.value for each in own}
            return tuple((n, self._tree(names[n], events)) for n in sorted(names) if names[n])
        data = bytearray(node.before)
        for kind, _, at, value in own:
            data.extend(bytes(max(0, at - len(data))))
            data[at : at + len(value) if kind == "write" else None] = value
        return bytes(data)


def editions_after_cuts(history, scratch, load):
    """What `load` finds, before the work has returned and after. None stands for no file."""
    found = {False: set(), True: set()}
    for tree, has_returned in history.outcomes():
        write_tree(scratch, tree)
        edition = None
        with contextlib.suppress(FileNotFoundError):
            edition = load(scratch)
        found[has_returned].add(edition)
    return found[False], found[True]
