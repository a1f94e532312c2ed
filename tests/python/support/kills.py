"""Real SIGKILLs. The page cache survives them, so they test atomicity and not durability."""

import itertools
import mmap
import os
import random
import signal
import time
import traceback

from saves import KINDS, assert_tidy
from support import eventually


def kill_while_saving(folder, name, kills):
    (save, load), path, chance = KINDS[name], str(folder / name), random.Random(name)
    save(path, 0)
    start = time.monotonic()
    save(path, 0)
    duration = time.monotonic() - start
    # The child's latest edition to have begun, and to have returned.
    editions = memoryview(mmap.mmap(-1, 16)).cast("q")
    for _ in range(kills):
        first = editions[1] = load(path)
        editions[0] = first
        child = os.fork()
        if not child:
            try:
                for editions[0] in itertools.count(first + 1):
                    save(path, editions[0])
                    editions[1] = editions[0]
            finally:
                traceback.print_exc()
                os._exit(1)
        try:
            eventually(lambda first=first: editions[1] > first)
            time.sleep(chance.uniform(0, duration))
        finally:
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert load(path) in editions
        # A kill between naming a file and publishing it leaves that name, until the next save.
        assert sum(len(names) for _, _, names in os.walk(folder)) <= (5 if name == "dcp" else 2)
    save(path, 0)
    assert_tidy(folder)
    assert sum(len(names) for _, _, names in os.walk(folder)) == (2 if name == "dcp" else 1)
