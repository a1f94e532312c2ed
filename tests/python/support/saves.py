"""Every kind of save, behind one interface, for the rigs that treat them all alike.

An edition is a small number that stands for contents. `load` checks every byte, and says which
edition it found.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from support import require

import tensorferry as ferry
import tensorferry.numpy

torch, dcp = require("torch"), require("torch.distributed.checkpoint")
ours, our_dcp = require("tensorferry.torch"), require("tensorferry.dcp")
optim = require("tensorferry.optim")

# Both sides of the sizes at which the formats change their ways.
LENGTHS = {"large": 70_001, "small": 33}
NBYTES = 4 * sum(LENGTHS.values())


class Kind(NamedTuple):
    save: Callable[..., object]  # A path, an edition, and options.
    load: Callable[[str], int]


def arrays(edition):
    return {name: np.arange(n, dtype=np.float32) + edition for name, n in LENGTHS.items()}


def tensors(edition):
    return {name: torch.from_numpy(array) for name, array in arrays(edition).items()}


def flat(edition):
    return np.concatenate(list(arrays(edition).values()))


def edition_of(state):
    edition = int(state["small"][0])
    assert state.keys() == LENGTHS.keys()
    for name, expected in arrays(edition).items():
        assert np.array_equal(np.asarray(state[name]), expected), f"{name} is not edition {edition}"
    return edition


def read_flat(path):
    assert os.path.getsize(path) == NBYTES
    values = ferry.read(path, np.empty(NBYTES // 4, np.float32))
    return edition_of(dict(zip(LENGTHS, np.split(values, [LENGTHS["large"]]), strict=True)))


def stream(path, edition, **options):
    with ferry.Writer(path, buffer_size=64 << 10, **options) as out:
        for array in arrays(edition).values():
            out.write(array)


def add_each(state, path, **options):
    with ours.TensorWriter(path, **options) as out:
        for name, tensor in state.items():
            out.add(name, tensor)


@contextlib.contextmanager
def _dcp_call():
    """DCP wraps every error, and warns that there is only one rank."""
    warnings.filterwarnings("ignore", "torch.distributed is")
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


def save_dcp(path, edition, **options):
    with _dcp_call():
        dcp.save(tensors(edition), storage_writer=our_dcp.Writer(path, **options))


def load_dcp(path):
    state, reader = tensors(-1), our_dcp.Reader(path)
    metadata = reader.read_metadata()  # DCP would turn an error here into an AssertionError.
    reader.read_metadata = lambda: metadata
    with _dcp_call():
        dcp.load(state, storage_reader=reader)
    return edition_of(state)


def _adamw(parameters, folder):
    return optim.AdamW(parameters, betas=(0.0, 0.9), swap_dir=folder, memory_limit="4M")


def _offloaded(parameters, folder):
    return optim.offload(torch.optim.Adam(parameters, betas=(0.0, 0.9)), folder, "4M")


def _optimizer(make, path):
    """With no momentum, the first moment is the latest gradient."""
    parameters = [torch.nn.Parameter(each) for each in tensors(0).values()]
    return make(
        parameters, os.environ.get("FERRY_TEST_SWAP_DIR") or os.path.dirname(path)
    ), parameters


def step_and_save(make, path, edition, **options):
    optimizer, parameters = _optimizer(make, path)
    for step in (0, edition):
        for parameter, gradient in zip(parameters, tensors(step).values(), strict=True):
            parameter.grad = gradient
        optimizer.step()
    optimizer.save_state(path, **options)


def load_optimizer(make, path):
    optimizer, _ = _optimizer(make, path)
    optimizer.load_state(path)
    state = optimizer.state_dict()["state"]
    return edition_of({name: state[index]["exp_avg"] for index, name in enumerate(LENGTHS)})


def _of_dict(save, load, make=tensors):
    return Kind(
        lambda path, edition, **options: save(make(edition), path, **options),
        lambda p: edition_of(load(p)),
    )


def _of_optimizer(make):
    return Kind(functools.partial(step_and_save, make), functools.partial(load_optimizer, make))


KINDS = {
    "whole": Kind(
        lambda path, edition, **options: ferry.write(path, flat(edition), **options), read_flat
    ),
    "writer": Kind(stream, read_flat),
    "numpy": _of_dict(tensorferry.numpy.save_file, tensorferry.numpy.load_file, arrays),
    "safetensors": _of_dict(ours.save_file, ours.load_file),
    "added": _of_dict(add_each, ours.load_file),
    "zip": _of_dict(ours.save, ours.load),
    "async": _of_dict(
        lambda *arguments, **options: ours.async_save(*arguments, **options).result(), ours.load
    ),
    "dcp": Kind(save_dcp, load_dcp),
    "adamw": _of_optimizer(_adamw),
    "offload": _of_optimizer(_offloaded),
}


def save_shards(folder, edition, count, save=ours.save_file, **options):
    """Three small tensors, in one, two or three files."""
    state = {name: torch.full((2,), edition) for name in "abc"}
    save(state, folder, max_shard_size={1: 48, 2: 32, 3: 16}[count], **options)


def load_shards(folder):
    state = ours.load_file(folder)
    [edition] = torch.cat(list(state.values())).unique().tolist()
    assert list(state) == ["a", "b", "c"]
    return edition


def shard_names(count):
    numbered = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    return [*numbered, "model.safetensors.index.json"] if count > 1 else ["model.safetensors"]


def patch_and_swap(folder, edition):
    """What is not a save: unaligned writes to a shared file, and a store."""
    data, path = flat(edition).tobytes(), os.path.join(folder, "patched")
    try:
        with ferry.File(path, "w") as file:
            for start in range(0, len(data), 70_001):
                file.write(data[start : start + 70_001], start)
            file.sync()
        assert read_flat(path) == edition
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    with ferry.Store(folder) as store:
        put = store.put("key", data)
        get = store.get("key", found := bytearray(len(data)))
        put.wait()
        get.wait()
    assert found == data


def do_everything(folder, edition):
    for name, kind in KINDS.items():
        path = os.path.join(folder, name)
        kind.save(path, edition)
        assert kind.load(path) == edition, name
    patch_and_swap(folder, edition)
    assert_tidy(folder)


def assert_tidy(folder):
    assert set(os.listdir(folder)) <= {*KINDS, "lost+found"}
