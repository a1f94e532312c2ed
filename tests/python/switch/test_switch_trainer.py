"""Under the switch, Trainer saves an optimizer's state from its store, and still as a snapshot."""

import errno
import logging

import pytest
import torch
from support import require

import tensorferry as ferry
from tensorferry._disk import loans, mapped
from tensorferry._disk import tensor as disk_tensors
from tensorferry.optim import AdamW, offload

transformers = require("transformers")
SHAPES = [(3 << 20,), (7,), (300, 500), (0,), (3 << 20,), (5, 3)]
MAKERS = {
    "AdamW": AdamW,
    "offload": lambda params, **options: offload(torch.optim.AdamW(params), **options),
}


@pytest.fixture(params=MAKERS)
def trainer(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_DEEPSPEED", "0")  # That could not be undone.
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.rand(shape) for shape in SHAPES)
    model[2].data = torch.rand(500, 300).t()
    for each in model:
        each.grad = torch.rand_like(each)
    optimizer = MAKERS[request.param](model.parameters(), swap_dir=tmp_path, memory_limit="64M")
    optimizer.step()
    arguments = transformers.TrainingArguments(tmp_path, report_to="none", use_cpu=True)
    made = transformers.Trainer(model, arguments, optimizers=(optimizer, None))
    made.create_scheduler(1)
    made.expected = optimizer.state_dict()["state"]
    made.optimizer = made.accelerator.prepare(optimizer)
    original = transformers.Trainer._save_optimizer_and_scheduler
    ferry.install()
    yield made
    ferry.uninstall()
    assert transformers.Trainer._save_optimizer_and_scheduler is original


@pytest.fixture
def copied(monkeypatch):
    """The storages that are copied, in either way."""
    found, move = [], loans.move_to_scratch

    def copy(views, folders):
        found.extend(views)
        return mapped.MappedCopy(views, folders)

    monkeypatch.setattr(disk_tensors, "MappedCopy", copy)
    monkeypatch.setattr(loans, "move_to_scratch", lambda all: (found.extend(all), move(all)))
    return found


def save(trainer):
    trainer._save_optimizer_and_scheduler(trainer.args.output_dir)
    return torch.load(f"{trainer.args.output_dir}/optimizer.pt")["state"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_nothing_is_copied(trainer, copied, caplog):
    caplog.set_level(logging.DEBUG, "tensorferry")
    assert_same(save(trainer), trainer.expected)
    assert not copied
    assert any(each.startswith("served transformers.trainer") for each in caplog.messages)
    assert type(trainer.optimizer.state_dict()["state"][0]["exp_avg"]) is torch.Tensor


def test_a_hook_may_change_the_snapshot_and_keep_it(trainer, copied):
    kept = []

    def hook(_, packed):
        packed["state"][0]["exp_avg"].mul_(2)
        kept.append(packed["state"][4]["exp_avg"])

    optimizer = trainer.optimizer.optimizer
    with optimizer.register_state_dict_post_hook(hook):
        assert_same(save(trainer)[0]["exp_avg"], 2 * trainer.expected[0]["exp_avg"])
    assert len(copied) == 2
    assert_same(optimizer.state_dict()["state"], trainer.expected)
    optimizer.step()
    assert torch.equal(kept[0], trainer.expected[4]["exp_avg"])


def test_a_failed_save_leaves_the_optimizer_usable_and_the_snapshot_not(trainer, copied):
    kept = []

    def fail(_, packed):
        kept.append(packed["state"][0]["exp_avg"])
        raise OSError(errno.ENOSPC, "full")

    optimizer = trainer.optimizer.optimizer
    with optimizer.register_state_dict_post_hook(fail), pytest.raises(OSError, match="full"):
        save(trainer)
    assert not copied
    optimizer.step()
    with pytest.raises(RuntimeError, match="has failed"):
        kept[0].sum()


def test_another_save_gets_plain_tensors(trainer, monkeypatch):
    saved = []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda obj, path: saved.append(obj))
        trainer._save_optimizer_and_scheduler(trainer.args.output_dir)
    assert type(saved[0]["state"][0]["exp_avg"]) is torch.Tensor
