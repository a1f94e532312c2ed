"""tensorferry.dcp, against torch's FileSystemWriter and FileSystemReader."""

import contextlib
import errno
import fcntl
import itertools
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dcp_jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from older_torch import (
    CACHES_PLANS,
    SAVES_WITHOUT_COLLECTIVES,
    SerializationFormat,
    StreamTransformExtension,
    needs,
    takes,
)
from support import MIB, fork, run_python
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from zip_support import (
    DATA,
    RunsCode,
    assert_equal,
    drop_cache,
    flip_bit_in,
    growth_of,
    peak_growth,
    randn,
    sample_state,
)

import tensorferry as ferry
from tensorferry._compat.dcp import HIDES_METADATA_ERRORS
from tensorferry._formats.dcp import folder as dcp_folder
from tensorferry._native import default_engine
from tensorferry.dcp import Reader, Writer, _fill

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch.distributed is (disabled|unavail)|existing check).*"
)
without_collectives = needs(SAVES_WITHOUT_COLLECTIVES, "use_collectives")
each_writer = pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])


@contextlib.contextmanager
def unwrapped():
    try:
        yield
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


def save(state, folder, writer=Writer, **options):
    with unwrapped():
        dcp.save(state, storage_writer=writer(folder), **options)


def load(into, folder, reader=Reader, **options):
    with unwrapped():
        dcp.load(into, storage_reader=reader(folder), **options)
    return into


def blank(state, dtype=None):
    return {
        name: torch.zeros(value.shape, dtype=dtype or value.dtype) if torch.is_tensor(value) else 0
        for name, value in state.items()
    }


def data_file(folder):
    (path,) = folder.glob("*.distcp")
    return path


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(Writer, Reader), (Writer, dcp.FileSystemReader), (dcp.FileSystemWriter, Reader)],
)
@pytest.mark.parametrize("rows", [3, 700])
def test_interchangeable_with_the_stock_pair(tmp_path, writer, reader, rows):
    base = randn(rows, 501)
    state = {
        "plain": base,
        "transposed": base.T,
        "stepped": base[::2, 1::2],
        "broadcast": base[0].expand(rows, 501),
        "conjugate": torch.complex(base, base).conj(),
        "float8": base.to(torch.float8_e5m2),
        "bool": base > 0,
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5).double(),
        "step": 7,
        "long text": "x" * 300_000,
    }
    save(state, tmp_path, writer)
    assert_equal(load(blank(state), tmp_path, reader), state)
    assert ferry.verify(tmp_path).checksummed == len(state)


@each_writer
def test_any_part_into_any_dtype_and_layout(tmp_path, writer, monkeypatch):
    monkeypatch.setattr(_fill, "_BOUNCE_BYTES", 20_000)
    whole = randn(40, 50, 120)
    state = {"plain": whole, "permuted": whole.permute(2, 0, 1)}
    save(state, tmp_path, writer)
    reader, chance = Reader(tmp_path), random.Random(0)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, True)
    for index, dtype, _ in itertools.product(
        metadata.storage_data, (torch.float32, torch.float64), range(15)
    ):
        source = state[index.fqn]
        cuts = [
            slice(*(sorted(chance.sample(range(n + 1), 2)) if chance.random() < 0.5 else (0, n)))
            for n in source.shape
        ]
        expected = source[tuple(cuts)].to(dtype)
        target = torch.zeros(expected.shape[::-1], dtype=dtype).permute(2, 1, 0)
        target = target.contiguous() if chance.random() < 0.5 else target
        planner = dcp.DefaultLoadPlanner()
        planner.set_up_planner({index.fqn: target}, metadata)
        corner = torch.Size(cut.start for cut in cuts)
        item = ReadItem(LoadItemType.TENSOR, index, (0, 0, 0), index, corner, target.shape)
        reader.read_data(LoadPlan([item]), planner).wait()
        assert_equal(target, expected)


def test_two_ranks_reshard_and_save_in_the_background(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, dcp_jobs.__file__, tmp_path, str(rank)], env=environment)
        for rank in range(dcp_jobs.RANKS)
    ]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    folder, state = tmp_path / "not/yet/there", dcp_jobs.whole_state()
    assert_equal(load(blank(state), folder), state)
    assert ferry.verify(folder).files == len(os.listdir(folder)) == 3
    if SAVES_WITHOUT_COLLECTIVES:
        assert ferry.verify(tmp_path / "local").files == len(os.listdir(tmp_path / "local")) == 4


def test_a_crash_at_any_step_leaves_one_whole_checkpoint(tmp_path):
    """The process dies just before, in turn, each step that changes the folder's names."""

    def state(step):
        return {"a": torch.full((9,), step), "b": torch.full((9,), step), "step": step}

    def save_and_die(step, fatal_call):
        calls = itertools.count()

        def mortal(function):
            def call(*arguments, **options):
                if next(calls) == fatal_call:
                    os._exit(9)
                return function(*arguments, **options)

            return call

        Writer.write_data, Writer.finish = mortal(Writer.write_data), mortal(Writer.finish)
        dcp_folder.write, os.unlink = mortal(dcp_folder.write), mortal(os.unlink)
        dcp_folder.Save.end = mortal(dcp_folder.Save.end)
        save(state(step), tmp_path)

    save(state(0), tmp_path, dcp.FileSystemWriter)
    held = [0]
    for step, fatal_call in enumerate([0, 1, 2, 2, 2, 3, 4, 4, 5], 1):
        fork(lambda step=step, call=fatal_call: save_and_die(step, call))(9)
        loaded = load(blank(state(0)), tmp_path, dcp.FileSystemReader)
        assert loaded["step"] in (held[-1], step)
        assert_equal(loaded, state(loaded["step"]))
        assert len(os.listdir(tmp_path)) <= 3
        held.append(loaded["step"])
    assert 1 < len(set(held)) < len(held)
    (tmp_path / "notes.txt").touch()
    save(state(99), tmp_path)
    assert len(os.listdir(tmp_path)) == 3


def test_saves_that_overlap_do_not_remove_each_others_files(tmp_path):
    class Interrupted(Writer):
        def finish(self, metadata, results):
            save({"a": torch.zeros(3)}, tmp_path)
            super().finish(metadata, results)

    save({"a": torch.ones(3)}, tmp_path, Interrupted)
    assert_equal(load({"a": torch.empty(3)}, tmp_path), {"a": torch.ones(3)})
    assert len(os.listdir(tmp_path)) == 2


def test_saves_may_overlap_through_one_writer(tmp_path):
    class Interrupted(Writer):
        def finish(self, metadata, results):
            if "first" in metadata.state_dict_metadata:
                with ThreadPoolExecutor() as pool:
                    pool.submit(save, {"second": 2}, tmp_path, lambda _: self).result()
            super().finish(metadata, results)

    save({"first": 1}, tmp_path, Interrupted)
    assert load({"first": 0}, tmp_path) == {"first": 1}
    assert len(os.listdir(tmp_path)) == 2


@without_collectives
def test_without_collectives_a_rank_removes_only_its_own_leftovers(tmp_path):
    own, others = tmp_path / "__0_5.distcp", tmp_path / "__1_5.distcp"
    old, recent = (tmp_path / f".tensorferry-{n:016x}-0.tmp" for n in range(2))
    for path in (own, others, old, recent):
        path.touch()
    os.utime(old, (0, 0))
    save({"a": 1}, tmp_path, use_collectives=False)
    assert [path.exists() for path in (own, others, old, recent)] == [False, True, False, True]


@pytest.mark.parametrize(
    "options", [pytest.param({"use_collectives": False}, marks=without_collectives), {}]
)
def test_without_locks_only_the_replaced_checkpoint_goes(tmp_path, monkeypatch, options):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "__0_5.distcp").touch()
    for step in range(2):
        save({"a": step}, tmp_path, **options)
    assert (tmp_path / "__0_5.distcp").exists()
    assert len(os.listdir(tmp_path)) == 3


def test_temporary_files_are_removed_once_their_writer_is_dead(tmp_path):
    dead, live = (tmp_path / f".tensorferry-{n:016x}-0.tmp" for n in range(2))
    dead.touch()
    with live.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        save({"a": 1}, tmp_path)
    assert (dead.exists(), live.exists()) == (False, True)


@needs(SerializationFormat, "SerializationFormat")
def test_only_torchs_own_format_is_written(tmp_path):
    save(
        {"a": 1}, tmp_path, lambda p: Writer(p, serialization_format=SerializationFormat.TORCH_SAVE)
    )
    with pytest.raises(ValueError, match="must be SerializationFormat"):
        Writer(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    with pytest.raises(ValueError, match="_extensions"):
        Writer(tmp_path, _extensions=[object()])


@pytest.mark.parametrize("method", ["resolve_data", "lookup_object", "transform_object"])
@pytest.mark.parametrize("size", [100, 200_001])
def test_a_save_planner_with_one_scratch_tensor(tmp_path, method, size):
    planner, scratch = dcp.DefaultSavePlanner(), torch.empty(size)
    default = getattr(planner, method)
    setattr(planner, method, lambda *arguments: scratch.copy_(default(*arguments)))
    state = {str(seed): randn(size, seed=seed) for seed in range(3)}
    save(state, tmp_path, planner=planner)
    assert_equal(load(blank(state), tmp_path), state)


def test_metadata_is_not_published_without_its_data(tmp_path):
    class Elsewhere(Writer):
        def finish(self, metadata, results):
            (tmp_path / results[0][0].storage_data.relative_path).unlink()
            super().finish(metadata, results)

    save(sample_state(), tmp_path)
    with pytest.raises(FileNotFoundError):
        save({"a": torch.ones(3)}, tmp_path, Elsewhere)
    assert_equal(load(blank(sample_state()), tmp_path), sample_state())


@without_collectives
def test_only_a_save_with_collectives_replaces_the_other_kind(tmp_path):
    save({"a": 1}, tmp_path, use_collectives=False)
    save({"a": 2}, tmp_path)
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(FileExistsError, match="use_collectives"):
        save({"a": 3}, tmp_path, use_collectives=False)
    assert load({"a": 0}, tmp_path) == {"a": 2}


def test_what_a_save_may_replace(tmp_path):
    save({"a": 2}, tmp_path)
    with pytest.raises(RuntimeError, match="overwrite"):
        save({"a": 4}, tmp_path, lambda path: Writer(path, overwrite=False))
    with pytest.raises(ValueError, match="URL"):
        Writer("s3://bucket/checkpoint")
    assert load({"a": 0}, tmp_path) == {"a": 2}


def test_a_writer_can_be_pickled_reused_and_given_cached_plans(tmp_path):
    writer = pickle.loads(pickle.dumps(Writer(tmp_path / "unused")))
    options = {"enable_plan_caching": True} if CACHES_PLANS else {}
    planner = type("Caching", (dcp.DefaultSavePlanner,), {})(**options)
    for step in range(3):
        state = {"a": torch.full((3,), step)}
        dcp.save(state, checkpoint_id=tmp_path / "used", storage_writer=writer, planner=planner)
        assert_equal(load(blank(state), tmp_path / "used"), state)
        assert len(os.listdir(tmp_path / "used")) == 2


def test_a_planner_with_one_scratch_tensor(tmp_path):
    scratch = torch.empty(100_000)

    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return scratch.zero_()

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(2 * tensor)

    state = {str(seed): randn(100_000, seed=seed) for seed in range(4)}
    save(state, tmp_path)
    loaded = load(blank(state), tmp_path, planner=Doubling())
    assert_equal(loaded, {name: 2 * tensor for name, tensor in state.items()})


def test_untied_weights_into_tied_ones(tmp_path):
    save({"a": randn(MIB), "b": randn(MIB, seed=1)}, tmp_path)
    tied = torch.empty(MIB)
    assert_equal(load({"a": tied, "b": tied}, tmp_path)["a"], randn(MIB, seed=1))


@needs(StreamTransformExtension, "stream transforms")
def test_transformed_items_go_to_torch(tmp_path):
    class Unchanged(StreamTransformExtension):
        registry_name = staticmethod(lambda: "unchanged")
        from_descriptor = staticmethod(lambda version: Unchanged())
        get_descriptor = lambda self: "unchanged/1"  # noqa: E731
        transform_to = transform_from = lambda self, stream: used.append(1) or stream

    used = []
    save(
        sample_state(), tmp_path, lambda path: dcp.FileSystemWriter(path, _extensions=[Unchanged()])
    )
    reader = Reader(tmp_path)
    reader.transforms.extension_registry.register(Unchanged)
    assert_equal(load(blank(sample_state()), tmp_path, lambda _: reader), sample_state())
    assert len(used) == 2 * len(sample_state())
    assert ferry.verify(tmp_path).checksummed == 0


@each_writer
@pytest.mark.parametrize(("size", "dtype"), [(9, None), (3 * MIB, None), (3 * MIB, torch.half)])
def test_a_flipped_bit_names_the_tensor(tmp_path, writer, size, dtype):
    state = {"sound": randn(9, seed=1), "hit": randn(size)}
    save(state, tmp_path, writer)
    flip_bit_in(data_file(tmp_path), state["hit"])
    for check in (ferry.verify, lambda folder: load(blank(state, dtype), folder)):
        with pytest.raises(ferry.ChecksumError, match="item 'hit'"):
            check(tmp_path)


@each_writer
def test_a_flipped_bit_in_a_value_that_is_no_tensor(tmp_path, writer):
    save({"note": "findable"}, tmp_path, writer)
    path = data_file(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"findable", b"findabld"))
    for check in (ferry.verify, lambda folder: load({"note": ""}, folder)):
        with pytest.raises(ferry.ChecksumError, match="item 'note'"):
            check(tmp_path)


def test_damaged_folders(tmp_path, caplog):
    def flip_metadata(folder):
        path = folder / ".metadata"
        path.write_bytes(path.read_bytes().replace(b"weight", b"weighu"))

    def place(**fields):
        def edit(metadata):
            for each in metadata.storage_data.values():
                vars(each).update(fields)

        return lambda folder: edit_metadata(folder, edit)

    for number, (damage, words) in enumerate(
        [
            (flip_metadata, "metadata does not match"),
            (lambda folder: os.truncate(folder / ".metadata", 100), "damaged pickle"),
            (lambda folder: os.truncate(data_file(folder), 1000), "the file has only"),
            (lambda folder: data_file(folder).unlink(), "distcp"),
            (place(relative_path="../x"), "not in the folder"),
            (place(relative_path=str(tmp_path / "x")), "not in the folder"),
            (place(relative_path=("x",)), "no proper name"),
            (place(length=2**62), "the file has only"),
            (place(offset=-1), "no proper place"),
        ]
    ):
        folder = tmp_path / str(number)
        save(sample_state(), folder)
        damage(folder)
        with pytest.raises(ferry.FormatError, match=words):
            ferry.verify(folder)
        # torch turns any failure to read the metadata into an AssertionError.
        caplog.clear()
        with pytest.raises((ferry.FormatError, FileNotFoundError, AssertionError)) as caught:
            load(blank(sample_state()), folder)
        logged = [record.getMessage() for record in caplog.records if record.name == "tensorferry"]
        assert words in str(caught.value) + "".join(logged * HIDES_METADATA_ERRORS)


def test_verify_runs_nothing_from_the_metadata(tmp_path):
    save(sample_state(), tmp_path)
    edit_metadata(tmp_path, lambda m: setattr(m, "planner_data", RunsCode(tmp_path / "ran")))
    assert ferry.verify(tmp_path).checksummed == 4
    (tmp_path / ".metadata").write_bytes(pickle.dumps(RunsCode(tmp_path / "ran")))
    with pytest.raises(ferry.FormatError, match="not the metadata"):
        ferry.verify(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_verify_survives_keys_that_are_costly_to_hash(tmp_path):
    for number, nesting in enumerate([b"\x85" * 400_000, b"2\x86" * 60, b"22\x87" * 60]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / ".metadata").write_bytes(b"\x80\x02})" + nesting + b"Ns.")
    code = """
        import pathlib, sys, tensorferry
        for folder in pathlib.Path(sys.argv[1]).iterdir():
            try:
                tensorferry.verify(folder)
            except tensorferry.FormatError as error:
                print(error)
        """
    assert run_python(code, tmp_path).stdout.count("not the metadata") == 3


def test_verify_misses_no_record_of_an_item(tmp_path):
    save({"a": torch.ones(3)}, tmp_path)
    path = data_file(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"data/0", b"data/1"))
    with pytest.raises(ferry.FormatError, match="no record 'data/0'"):
        ferry.verify(tmp_path)


def test_small_tensors_share_device_requests(tmp_path):
    state = {str(index): torch.full((8389,), float(index)) for index in range(2000)}
    assert growth_of("device_requests", lambda: save(state, tmp_path)) <= 110
    drop_cache(data_file(tmp_path))
    into = blank(state)
    assert growth_of("device_requests", lambda: load(into, tmp_path)) <= 110
    assert_equal(into, state)


def test_views_and_casts_need_no_second_copy(tmp_path):
    state = {"a": torch.ones(64, MIB)[:, 1:]}
    allowance = default_engine().staging_bytes + 64 * MIB
    assert peak_growth(lambda: save(state, tmp_path)) < allowance
    into = blank(state, torch.int8)
    assert peak_growth(lambda: load(into, tmp_path)) < allowance
    assert peak_growth(lambda: ferry.verify(tmp_path)) < allowance
    assert into["a"].min() == 1


def test_a_folder_from_the_first_release():
    # torch 2.16 wrote its metadata, which torch's own reader can't read in an earlier release.
    for reader in [Reader] + [dcp.FileSystemReader] * takes(TensorProperties, "strides"):
        assert_equal(load(blank(sample_state()), DATA / "0.1.0-dcp", reader), sample_state())
    assert ferry.verify(DATA / "0.1.0-dcp").checksummed == 4


def test_the_snapshot_for_async_save_shares_no_memory(tmp_path):
    state = {"model": {"w": torch.nn.Parameter(torch.ones(3, 2))}, "list": [torch.ones(2), 7]}
    staged = Writer(tmp_path).stage(state)
    state["model"]["w"].data.zero_()
    state["list"][0].zero_()
    assert staged["model"]["w"].sum() == 6
    assert (staged["list"][0].sum(), staged["list"][1]) == (2, 7)
