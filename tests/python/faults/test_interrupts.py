"""Ctrl-C, and a signal handler that saves, at every line of every save and load."""

import contextlib
import gc
import os
from itertools import count

import pytest
import saves
from interrupts import at_every_line, noting, press_ctrl_c, through_every_line
from saves import KINDS
from support import count_descriptors, eventually

import tensorferry as ferry
from tensorferry._io import progress as _progress

# The optimizers have tests of their own.
each_kind = pytest.mark.parametrize("name", [n for n in KINDS if n not in ("adamw", "offload")])
each_format = pytest.mark.parametrize("name", ["whole", "numpy", "safetensors", "zip", "dcp"])
pytestmark = pytest.mark.filterwarnings("ignore:.*Writer was never closed")


@contextlib.contextmanager
def leaking_nothing():
    gc.collect()
    before = count_descriptors()
    yield
    gc.collect()
    eventually(lambda: count_descriptors() <= before)


@each_kind
def test_ctrl_c_in_a_save(tmp_path, name):
    kind, path, edition = KINDS[name], tmp_path / name, 0
    kind.save(path, edition)
    entries = len(list(tmp_path.rglob("*")))

    def save():
        kind.save(path, edition + 1)

    with leaking_nothing():
        for place, error in at_every_line(save, press_ctrl_c):
            with noting(place):
                assert isinstance(error, KeyboardInterrupt | saves.dcp.CheckpointException)
                assert kind.load(path) in (edition, edition + 1)
                assert os.listdir(tmp_path) == [name]
                edition += 2
                kind.save(path, edition)
                assert kind.load(path) == edition
        del error
    kind.save(path, edition)
    assert len(list(tmp_path.rglob("*"))) == entries


@each_format
def test_ctrl_c_in_a_load(tmp_path, name):
    kind, path = KINDS[name], tmp_path / name
    kind.save(path, 1)
    with leaking_nothing():
        for place, error in at_every_line(lambda: kind.load(path), press_ctrl_c):
            with noting(place):
                assert isinstance(error, KeyboardInterrupt | saves.dcp.CheckpointException)
                assert kind.load(path) == 1
        del error


@each_kind
def test_a_handler_saves_during_a_save(tmp_path, name):
    kind, path, edition = KINDS[name], tmp_path / name, 0
    kind.save(path, edition)

    def save():
        kind.save(path, edition + 1)

    def handler():
        kind.save(path, edition + 2)
        assert kind.load(path) == edition + 2

    for place, error in at_every_line(save, handler):
        with noting(place):
            if error:
                raise error
            assert kind.load(path) in (edition + 1, edition + 2)
            assert os.listdir(tmp_path) == [name]
            edition += 2


@each_format
def test_a_handler_saves_during_a_load(tmp_path, name):
    kind, path, other, editions = KINDS[name], tmp_path / name, tmp_path / "other", count()
    kind.save(path, -1)

    def load():
        assert kind.load(path) == -1

    def handler():
        ferry.write(other, data := b"%d" % next(editions), durable=False)
        assert other.read_bytes() == data

    through_every_line(load, handler)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("name", ["writer", "safetensors", "zip"])
def test_a_save_in_place(tmp_path, name, raises):
    kind, path, edition = KINDS[name], tmp_path / name, 0

    def save(step=1):
        kind.save(path, edition + step, atomic=False)

    for place, error in at_every_line(save, press_ctrl_c if raises else lambda: save(2)):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt) if raises else error is None
            if raises:
                save(2)
                del error  # Whatever its frames held must not undo the later save.
            assert kind.load(path) - edition in ((2,) if raises else (1, 2))
            edition += 2


def test_ctrl_c_leaves_an_open_file_usable(path):
    expected = saves.tensors(1)
    saves.ours.save_file(expected, path)
    with saves.ours.safe_open(path) as file:

        def read():
            assert file.get_tensor("large").equal(expected["large"])
            assert file.get_slice("large")[5:900:2].equal(expected["large"][5:900:2])

        for place, error in at_every_line(read, press_ctrl_c):
            with noting(place):
                assert isinstance(error, KeyboardInterrupt)
                read()


@pytest.mark.parametrize("raises", [False, True])
def test_an_interruption_of_read_ahead(path, raises):
    expected = {f"{at:02}": saves.torch.full((30_000,), at) for at in range(12)}
    saves.ours.save_file(expected, path)
    files = [saves.ours.safe_open(path)]

    def read():
        for name, tensor in expected.items():
            assert files[0].get_tensor(name).equal(tensor)

    for place, error in at_every_line(read, press_ctrl_c if raises else read):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt) if raises else error is None
            with files[0]:
                read()
            files[0] = saves.ours.safe_open(path)


def test_ctrl_c_leaves_no_progress_callback_behind(path):
    def save():
        saves.ours.save(saves.tensors(0), path, progress=lambda *_: None)

    for place, _ in at_every_line(save, press_ctrl_c):
        assert _progress._meter.get() is None, place
