"""Random requests, none waited for in between, against a bytearray."""

import tempfile
from pathlib import Path

from support import KIB, noise, require

import tensorferry as ferry

hypothesis = require("hypothesis")
st = hypothesis.strategies

near_a_block = st.builds(
    lambda blocks, slack: max(0, blocks * 4096 + slack),
    st.integers(0, 24),
    st.sampled_from([0, 0, 0, -1, 1, 512]),
)
extents = near_a_block | st.integers(0, 100_000)
# The offset, the size, how far the memory is from a page boundary, and its step.
segments = st.tuples(
    extents, extents, st.sampled_from([0, 0, 1, 512]), st.sampled_from([1, 1, 1, 2, -1])
)
operations = st.tuples(
    st.sampled_from(["write", "write", "read", "read", "sync", "reopen"]),
    st.lists(segments, min_size=1, max_size=4),
    st.booleans(),
)
knobs = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([4 * KIB, 16 * KIB, None]),
        "staging_bytes": st.sampled_from([16 * KIB, 256 * KIB]),
        "queue_depth": st.sampled_from([1, 4, None]),
        "threads": st.integers(1, 3),
        "direct": st.sampled_from([True, False, None]),
        "single_submit": st.booleans(),
        "overlap_events": st.booleans(),
    }
)


def allocate(size, misalignment, step):
    return ferry.empty(misalignment + size * abs(step))[misalignment:][::step]


def start_write(file, model, segments, validate):
    pairs = []
    for offset, size, misalignment, step in segments:
        source = allocate(size, misalignment, step)
        source[:] = data = noise(size, seed=len(model) + offset + sum(model[-8:]))
        pairs.append((source, offset))
        if size:
            model.extend(bytes(max(0, offset - len(model))))
            model[offset : offset + size] = data
    return file.write_many(pairs, validate=validate), pairs, [bytes(s) for s, _ in pairs]


def start_read(file, model, segments, validate):
    pairs, expected = [], []
    for wanted_offset, size, misalignment, step in segments:
        offset = wanted_offset % (len(model) + 1)
        expected.append(bytes(model[offset : offset + size]))
        pairs.append((allocate(len(expected[-1]), misalignment, step), offset))
    return file.read_many(pairs, validate=validate), pairs, expected


@hypothesis.settings(max_examples=100, derandomize=True, deadline=None, database=None)
@hypothesis.given(knobs=knobs, operations=st.lists(operations, min_size=3, max_size=12))
def test_file_matches_the_model(backend, tmp_path_factory, knobs, operations):
    with (
        tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as directory,
        ferry.Engine(backend=backend, **knobs) as engine,
    ):
        path, model, started = Path(directory, "data.bin"), bytearray(), []
        file = ferry.File(path, "w", engine=engine)
        for name, segments, validate in operations:
            if name == "sync":
                file.sync()
                assert file.size == len(model)
            elif name == "reopen":
                file.close()
                file = ferry.File(path, "r+", engine=engine)
            else:
                start = start_write if name == "write" else start_read
                started.append(start(file, model, segments, validate))
        file.close()

        for request, pairs, expected in started:
            assert request.wait() == sum(map(len, expected))
            assert [bytes(memory) for memory, _ in pairs] == expected
        assert path.read_bytes() == model
