"""save_model and load_model, and sharded models."""

import json
import os

import pytest
import safetensors.torch
import torch
from safetensors_support import assert_same, flip_bit, write_index
from torch import nn

import tensorferry as ferry
import tensorferry.numpy
import tensorferry.torch
from tensorferry.torch import load_file, load_model, safe_open, save_file, save_model

INDEX = "model.safetensors.index.json"


def make_model(seed, tied=True):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {"head": nn.Linear(4, 9), "embed": nn.Embedding(9, 4), "norm": nn.BatchNorm1d(4)}
    )
    model.norm(torch.randn(3, 4))
    if tied:
        model.head.weight = model.embed.weight
    return model


def with_buffers(**buffers):
    model = nn.Module()
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


@pytest.mark.parametrize("saver", [tensorferry.torch, safetensors.torch])
@pytest.mark.parametrize("loader", [tensorferry.torch, safetensors.torch])
def test_tied_weights_are_saved_once_and_restored(path, saver, loader):
    source, target = make_model(0), make_model(1)
    saver.save_model(source, path, {"note": "x"})
    with safe_open(path) as file:
        assert set(source.state_dict()) - set(file.keys()) == {"head.weight"}
        assert file.metadata() == {"note": "x", "head.weight": "embed.weight"}
    missing, unexpected = loader.load_model(target, path)
    assert not missing and not unexpected
    assert_same(target.state_dict(), source.state_dict())
    assert target.head.weight is target.embed.weight


def test_a_tensor_is_left_out_only_if_another_holds_all_of_it(path):
    def build(start):
        a, b, c = torch.arange(start, start + 36.0).view(3, 12)
        return with_buffers(
            whole=a, part=a[2:5], turned=a.view(3, 4).T,
            left=b[:8], right=b[4:],
            even=c[::2], odd=c[1:10:2],
        )  # fmt: skip

    source, target, metadata = build(0), build(100), {"note": "x"}
    save_model(source, path, metadata)
    assert metadata == {"note": "x"}
    assert sorted(load_file(path)) == ["even", "left", "odd", "right", "turned"]
    assert load_model(target, path) == (set(), [])
    assert_same(target.state_dict(), source.state_dict())


def test_no_key_vanishes_silently(path):
    save_model(make_model(0), path)
    untied = make_model(1, tied=False)
    del untied["norm"]
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"head.weight".*Unexpected.*"norm.bias"'):
        load_model(untied, path)
    missing, unexpected = load_model(untied, path, strict=False)
    assert (missing, len(unexpected)) == ({"head.weight"}, 5)


def test_a_file_with_both_names_of_a_tied_weight_loads_as_torch_would(path):
    state = make_model(0, tied=False).state_dict()
    save_file(state, path)
    target, expected = make_model(1), make_model(2)
    with pytest.raises(RuntimeError, match=r'Unexpected.*"head.weight"'):
        load_model(target, path)
    assert load_model(target, path, strict=False) == (set(), ["head.weight"])
    expected.load_state_dict(state)
    assert_same(target.state_dict(), expected.state_dict())


def test_tied_names_may_repeat_the_same_values(path):
    def build(whole):
        return with_buffers(whole=whole, again=whole, turned=whole.T, item=whole[1, 2])

    values = torch.tensor([[float("nan"), 1, 2], [3, 4, 5]])
    state, target = build(values).state_dict(), build(torch.zeros(2, 3).half())
    save_file(state, path)
    assert load_model(target, path) == (set(), [])
    save_file(state | {"item": torch.tensor(9.0)}, path)
    assert load_model(target, path, strict=False)[1] == ["whole", "again", "turned"]


def test_no_device_means_the_cpu(path):
    save_model(make_model(0), path)
    assert load_file(path, device=None)["head.bias"].is_cpu
    assert load_model(make_model(1), path, device=None) == (set(), [])


def test_dtypes_are_cast_and_shapes_are_checked(path):
    source = make_model(0).half()
    save_model(source, path)
    target = make_model(1)
    load_model(target, path)
    assert_same(target.state_dict(), source.float().state_dict())
    target.head.bias = nn.Parameter(torch.zeros(3, 3, dtype=torch.half))
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        load_model(target, path)


def test_hooks_see_the_old_values_and_may_move_the_new(path):
    def swap(module, state, *_):
        assert module.a.item() == 0
        state["a"], state["b"] = state["b"], state["a"]

    save_file({"a": torch.tensor(1), "b": torch.tensor(2)}, path)
    model = with_buffers(a=torch.tensor(0), b=torch.tensor(0))
    model.register_load_state_dict_pre_hook(swap)
    load_model(model, path)
    assert (model.a.item(), model.b.item()) == (2, 1)


def test_a_damaged_file_leaves_the_model_as_it_was(path):
    save_model(make_model(0), path)
    flip_bit(path, -1)
    target = make_model(1)
    with pytest.raises(ferry.ChecksumError):
        load_model(target, path)
    assert_same(target.state_dict(), make_model(1).state_dict())


@pytest.fixture
def sharded(tmp_path):
    """A model's folder, laid out with links as in a Hugging Face snapshot."""
    state = make_model(0, tied=False).state_dict()
    folder, weight_map = tmp_path / "snapshot", {}
    folder.mkdir()
    for number in (1, 2):
        shard, names = f"model-0000{number}-of-00002.safetensors", list(state)[number - 1 :: 2]
        save_file({name: state[name] for name in names}, tmp_path / f"blob{number}")
        (folder / shard).symlink_to(f"../blob{number}")
        weight_map |= dict.fromkeys(names, shard)
    (folder / INDEX).symlink_to(write_index(tmp_path / "blob0", weight_map))
    return folder, state, weight_map


def test_a_sharded_model_loads_by_its_index_or_its_folder(sharded):
    folder, state, _ = sharded
    for where in (folder, folder / INDEX, os.fsencode(folder)):
        assert_same(load_file(where), state)
        assert sorted(tensorferry.numpy.load_file(where)) == sorted(state)
        report = ferry.verify(where)
        assert (report.files, report.items, report.checksummed) == (2, len(state), len(state))
    target = make_model(1, tied=False)
    load_model(target, folder)
    assert_same(target.state_dict(), state)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_may_come_from_an_editor(sharded, encoding):
    folder, state, weight_map = sharded
    text = json.dumps({"weight_map": {k: f"./{v}" for k, v in weight_map.items()}}, indent="\t")
    (folder / INDEX).write_text(text, encoding, newline="\r\n")
    assert_same(load_file(folder), state)


@pytest.mark.parametrize("check", [load_file, ferry.verify])
@pytest.mark.parametrize(
    "name", ["../blob1", "a/../../blob1", "{outside}/blob1", "", ".", "a\0", 5]
)
def test_an_index_cannot_name_a_file_outside_its_folder(sharded, check, name):
    folder, _, _ = sharded
    shard = name.format(outside=folder.parent) if isinstance(name, str) else name
    with pytest.raises(ferry.FormatError, match=f"{INDEX}: the shard"):
        check(write_index(folder / INDEX, {"head.weight": shard}))


@pytest.mark.parametrize("check", [load_file, ferry.verify])
def test_an_index_and_its_shards_must_agree(sharded, check):
    folder, _, weight_map = sharded
    index = folder / INDEX
    with pytest.raises(ferry.FormatError, match=r"'head\.bias' is not in .*00001"):
        check(write_index(index, weight_map | {"head.bias": weight_map["head.weight"]}))
    with pytest.raises(ferry.FormatError, match="'new' is not in .*00001"):  # noqa: RUF043
        ferry.verify(write_index(index, weight_map | {"new": weight_map["head.weight"]}))
    with pytest.raises(FileNotFoundError, match="absent"):
        check(write_index(index, weight_map | {"new": "absent"}))
    for text, words in [
        ("{}", "no weight_map"),
        ('{"weight_map": {', "not valid JSON"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "'a' is given two values"),
        ("<!DOCTYPE html>", "HTML"),
    ]:
        index.write_text(text)
        with pytest.raises(ferry.FormatError, match=words):
            check(index)


def test_an_index_may_list_a_tied_weight_that_no_shard_holds(sharded):
    folder, state, weight_map = sharded
    held = sum(tensor.nbytes for tensor in state.values())
    index = {"weight_map": weight_map | {"tied": weight_map["head.weight"]}}
    (folder / INDEX).write_text(json.dumps(index))
    assert_same(load_file(folder), state)
    (folder / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": held}}))
    assert_same(load_file(folder), state)
    assert ferry.verify(folder).items == len(state)

    (folder / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": held + 4}}))
    with pytest.warns(UserWarning, match="'tied' is not in .*, so it was not loaded"):
        assert_same(load_file(folder), state)
    with pytest.raises(ferry.FormatError, match="'tied' is not in"):
        ferry.verify(folder)


def test_the_index_decides_between_copies_and_unlisted_tensors_are_kept(tmp_path):
    save_file({"x": torch.tensor(1), "y": torch.tensor(1), "z": torch.tensor(1)}, tmp_path / "a")
    save_file({"x": torch.tensor(2), "y": torch.tensor(2)}, tmp_path / "b")
    assert load_file(write_index(tmp_path / INDEX, {"x": "a", "y": "b"})) == dict(x=1, y=2, z=1)
    with pytest.raises(ferry.FormatError, match="'x' is not listed, and is in both"):
        load_file(write_index(tmp_path / INDEX, {"z": "a", "y": "b"}))


def test_a_folder_must_hold_one_whole_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="No safetensors file"):
        load_file(tmp_path)
    shard = tmp_path / "model-00001-of-00002.safetensors"
    save_file({"x": torch.tensor(1)}, shard)
    for check in (load_file, ferry.verify):
        with pytest.raises(ferry.FormatError, match="only 1 of the 2 shards"):
            check(tmp_path)
    shard.rename(tmp_path / "a.safetensors")
    assert load_file(tmp_path) == {"x": 1}
    save_file({"x": torch.tensor(2)}, tmp_path / "b.safetensors")
    with pytest.raises(ferry.FormatError, match=r"a\.safetensors.*b\.safetensors"):
        load_file(tmp_path)
    save_file({"x": torch.tensor(3)}, tmp_path / "model.safetensors")
    assert load_file(tmp_path) == {"x": 3}
