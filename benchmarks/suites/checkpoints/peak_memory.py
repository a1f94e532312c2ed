"""Peak memory beyond the tensors while a checkpoint is saved and loaded, in a fresh process."""

from collections.abc import Sequence
from pathlib import Path

import tensorferry.torch
from benchmarks.contenders.checkpoints import OURS, STOCK
from benchmarks.harness import state_dicts
from benchmarks.harness.buffers import MIB
from benchmarks.harness.memory import forget_freed, peak_during, resident
from benchmarks.harness.state_dicts import State
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.suites.checkpoints.race import SUFFIXES, remove

ASYNC = "async"


def extra_bytes(directory: Path, size: int, kinds: Sequence[str]) -> dict[str, tuple[int, int]]:
    """For each format, or ASYNC: the extra bytes in its save and in its load."""
    _import_what_is_lazy(directory)
    # Before the engine starts, so that all of its staging counts in every reading.
    baseline = resident()
    state = state_dicts.transformer(size)
    expected, tensors = state_dicts.fingerprint(state), state_dicts.nbytes(state)
    return {
        kind: _round_trip(directory, kind, state, expected, baseline + tensors) for kind in kinds
    }


def _import_what_is_lazy(directory: Path) -> None:
    """torch's own code, which it loads on first use, is not to be counted."""
    state = state_dicts.transformer(MIB)
    for kind, library in STOCK.items():
        path = directory / f"memory{SUFFIXES[kind]}"
        library.save(state, path)
        library.load(path, state)
        remove(path)


def _round_trip(
    directory: Path, kind: str, state: State, expected: dict[str, int], baseline: int
) -> tuple[int, int]:
    library = OURS["torch" if kind == ASYNC else kind]
    path = directory / f"memory{SUFFIXES.get(kind, '.pt')}"
    if kind == ASYNC:
        baseline += state_dicts.nbytes(state)  # the snapshot, which is kept for next time
        saving = peak_during(lambda: tensorferry.torch.async_save(state, path).result())
    else:
        saving = peak_during(lambda: library.save(state, path))

    if kind == "dcp":
        for name in state:
            state[name].zero_()
    else:
        state.clear()
        forget_freed()
    loading = peak_during(lambda: state.update(library.load(path, state)))
    remove(path)
    if state_dicts.fingerprint(state) != expected:
        raise WrongBytesError(f"the state changed on its way through {path}")
    return saving - baseline, loading - baseline
