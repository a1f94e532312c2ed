"""The checkpoints that a model streams from, sound and not."""

import errno
import gc
import os
import random
import re
from functools import partial

import pytest
from interrupts import at_every_line, press_ctrl_c
from support import count_descriptors, in_new_process, require

torch = require("torch")

from stream_support import Experts, Language, layers, read_by, saved, streamed, twins  # noqa: E402
from torch import nn  # noqa: E402

import tensorferry as ferry  # noqa: E402
import tensorferry.torch as ft  # noqa: E402
from tensorferry.torch._stream import attach, defer, evaluate, open_checkpoint, read  # noqa: E402

X = torch.ones(2, 256)


def transposed(state):
    return {name: each.t().contiguous().t() for name, each in state.items()}


def in_one_storage(state):
    parts = torch.cat([each.flatten() for each in state.values()]).split(
        [*map(torch.numel, state.values())]
    )
    return {name: part.view_as(state[name]) for name, part in zip(state, parts, strict=True)}


SAVERS = {
    "shards": lambda state, path: ft.save_file(state, path, max_shard_size="700K"),
    "zip": torch.save,
    "nested": lambda state, path: torch.save({"epoch": 3, "model": state}, path),
    "transposed": lambda state, path: torch.save(transposed(state), path),
    "one storage": lambda state, path: torch.save(in_one_storage(state), path),
    "doubles": lambda state, path: ft.save_file({k: v.double() for k, v in state.items()}, path),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_each_kind_of_checkpoint(tmp_path, save):
    resident, tokens = Language(is_tied=False), torch.tensor([3, 900, 4])
    save(resident.state_dict(), tmp_path / "saved")
    limit = "4400K" if save is SAVERS["transposed"] else "1M"  # Then it can't be cut by rows.
    model = streamed(partial(Language, is_tied=False), tmp_path / "saved", limit)
    for _ in range(2):
        torch.testing.assert_close(model(tokens), resident(tokens))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("3.0.bias"), r"lacks '3\.0\.bias'"),
        (lambda state: state.update({"2.0.bias": torch.ones(3)}), r"'2\.0\.bias' has shape \(3,\)"),
        (lambda state: state.update({"1.0.bias": torch.ones(256).char()}), r"'1\.0\.bias' is int8"),
        (
            lambda state: state.update({"1.0.bias": torch.ones(256).to(torch.float8_e4m3fn)}),
            r"'1\.0\.bias' is float8_e4m3fn.*quantized",
        ),
    ],
)
def test_a_mismatch_is_refused_by_name_and_changes_nothing(tmp_path, change, message):
    model = layers(4)
    state, before = model.state_dict(), list(model.parameters())
    change(state)
    ft.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        ft.stream(model, tmp_path, memory_limit="512K")
    assert [*map(id, model.parameters())] == [*map(id, before)]


def test_a_buffer_that_is_not_saved_is_kept_unless_it_is_on_the_meta_device(tmp_path):
    _, path = saved(layers, tmp_path)
    model = layers().to("meta")
    model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="'table', which the model has on the meta device"):
        ft.stream(model, path, memory_limit="1M")
    model.table = table = torch.ones(3)
    assert ft.stream(model, path, memory_limit="1M").table is table


def test_a_weight_that_cannot_be_cut_is_refused_with_a_limit_that_does(tmp_path):
    def make():
        return nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 5), nn.Conv2d(64, 64, 3))

    resident, path = saved(make, tmp_path)
    x = torch.randn(1, 64, 9, 9)
    with pytest.raises(MemoryError, match=r"convolution\(\) needs '0\.weight'") as caught:
        streamed(make, path, "100K")(x)
    limit = re.search(r"memory_limit='(\w+)' would do", str(caught.value))[1]
    assert torch.equal(streamed(make, path, limit)(x), resident(x))


@pytest.mark.parametrize("name", ["body.7.0.weight", "embedding.weight"])
def test_damage_is_found_in_whole_weights_and_in_pieces_every_time(tmp_path, name):
    resident, path = saved(Language, tmp_path)
    data = bytearray(path.read_bytes())
    data[data.index(resident.state_dict()[name][100].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    model = streamed(Language, path, "700K")
    for _ in range(3):
        with pytest.raises(ferry.ChecksumError, match=name):
            model(torch.tensor([1]))
    with pytest.raises(ferry.ChecksumError, match=name):
        ft.save(model.state_dict(), tmp_path / "copy.pt")


def test_a_replaced_checkpoint_disturbs_nothing_and_files_close_with_the_model(tmp_path):
    resident, path = saved(layers, tmp_path)
    gc.collect()
    descriptors = count_descriptors()
    model = streamed(layers, path, "1M")
    ft.save_model(layers(), path)
    assert torch.equal(model(X), resident(X))
    path.unlink()
    assert torch.equal(model(X), resident(X))
    del model
    gc.collect()
    assert count_descriptors() == descriptors


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut short", "overwritten"])
def test_a_checkpoint_that_changes_in_place_raises(tmp_path, is_cut):
    _, path = saved(layers, tmp_path)
    os.utime(path, (0, 0))
    model = streamed(layers, path, "1M")
    model(X)
    os.truncate(path, 1 << 20) if is_cut else path.write_bytes(bytes(path.stat().st_size))
    for _ in range(2):
        with pytest.raises((OSError, EOFError), match=r"model\.safetensors"):
            model(X)


@in_new_process
def test_a_failing_drive_raises_and_the_model_recovers(tmp_path, device):
    resident, model = twins(layers, tmp_path)
    device.errno, device.bad_offset = errno.EIO, 3 << 20
    for _ in range(2):
        with pytest.raises(OSError, match="Input/output error"):
            model(X)
    device.errno = 0
    assert torch.equal(model(X), resident(X))


def test_ctrl_c_at_any_line_leaves_the_model_usable(tmp_path):
    resident, path = saved(Experts, tmp_path)
    x, chosen = torch.randn(2, 128), torch.tensor([3, 5])
    expected, models = resident(x, chosen), [streamed(partial(Experts, "index"), path, "200K")]
    skipped = ["_disk", "_compat", "_torch_memory", "sources.py", "operators.py", "strides.py"]
    for place, error in at_every_line(lambda: models[0](x, chosen), press_ctrl_c, skipping=skipped):
        assert isinstance(error, KeyboardInterrupt), place
        assert torch.is_grad_enabled(), place
        torch.testing.assert_close(models[0](x, chosen), expected, msg=place)


RECIPES = [
    lambda a, b: torch.cat([a, b], 0),
    lambda a, b: torch.cat([a, b.double()], -1),
    lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    lambda a, b: a.transpose(0, -1).contiguous(),
    lambda a, b: a.transpose(-1, -2),
    lambda a, b: a.chunk(2, 1)[-1],
    lambda a, b: a[1:] if len(a) > 1 else a,
    lambda a, b: a[..., ::2],
    lambda a, b: a.unbind(0)[-1].unsqueeze(0),
    lambda a, b: a.reshape(-1, 1, a.shape[-1]),
    lambda a, b: a.bfloat16(),
    lambda a, b: a * 2 + b,
    lambda a, b: a.index_select(0, torch.tensor([0, 0])),
]


def test_random_recipes_give_what_torch_gives_whole_and_by_rows(tmp_path):
    stored = {"a": torch.randn(4, 6, 2048), "b": torch.randn(4, 6, 2048)}
    ft.save_file(stored, tmp_path / "model.safetensors")
    lazy, chance = open_checkpoint(tmp_path), random.Random(0)
    for _ in range(80):
        pairs = [tuple(each.values()) for each in (stored, lazy)]
        for recipe in chance.choices(RECIPES, k=3):
            pairs = [(recipe(a, b), recipe(b, a)) for a, b in pairs]
        (expected, _), (ours, _) = pairs
        row = chance.randrange(len(ours))
        assert torch.equal(read(ours), expected) and ours.dtype == expected.dtype
        assert torch.equal(read(ours[row]), expected[row])
    assert torch.equal(lazy["a"], stored["a"]) and not torch.equal(lazy["a"], lazy["b"])
    assert evaluate(defer(stored["a"])[1].t()).data_ptr() == stored["a"][1].data_ptr()


def test_an_expert_that_is_fused_from_many_tensors_costs_only_its_own_bytes(tmp_path):
    resident = Experts()
    state = resident.state_dict()
    for at in range(3):
        halves = state.pop(f"stacks.{at}").chunk(2, 1)
        state |= {f"{at}.{n}.{h}": halves[h][n].t() for n in range(32) for h in range(2)}
    ft.save_file(state, tmp_path / "model.safetensors")
    lazy = open_checkpoint(tmp_path)
    for at in range(3):
        stacks = [torch.stack([lazy[f"{at}.{n}.{h}"] for n in range(32)]) for h in range(2)]
        lazy[f"stacks.{at}"] = torch.cat(stacks, 2).transpose(1, 2).contiguous()
    model = attach(Experts().to("meta"), lazy, memory_limit="1M")
    x, chosen = torch.randn(1, 128), torch.tensor([17])
    assert read_by(model, partial(model, x, chosen)) == 6 * 128 * 128 * 4
    assert torch.equal(model(x, chosen), resident(x, chosen))
