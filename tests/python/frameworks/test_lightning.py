"""Lightning training, on both optimizers and with the checkpoint plug-in."""

import errno
import os
import pickle
import threading

import pytest
import torch
from adamw_support import assert_close, assert_equal
from support import require

import tensorferry as ferry
from tensorferry.optim import AdamW, offload
from tensorferry.torch import DiskTensor, _async_save

lightning = require("lightning")
CheckpointIO = require("tensorferry.lightning").CheckpointIO
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

MAKERS = {
    "AdamW": lambda params, folder: AdamW(params, lr=0.01, eps=1e-3, swap_dir=folder),
    "offload": lambda params, folder: offload(in_memory(params), folder),
}


def in_memory(params, folder=None):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3)


class Regression(lightning.LightningModule):
    def __init__(self, make, folder):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
        self.make, self.folder = make, folder

    def training_step(self, batch, index):
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(128.0).view(16, 8).cos(), batch_size=4)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters(), self.folder)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(make, folder, epochs, checkpoint=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Regression(make, folder), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16-mixed", "gradient_clip_val": 0.1}], ids=["plain", "mixed"]
)
@pytest.mark.parametrize("name", MAKERS)
def test_fit_and_resume(name, options, tmp_path):
    reference = fit(in_memory, tmp_path, 4, **options).model.state_dict()
    whole = fit(MAKERS[name], tmp_path, 4, **options)
    assert_close(whole.model.state_dict(), reference)
    assert all(type(state["exp_avg"]) is DiskTensor for state in whole.optimizers[0].state.values())

    checkpoint = fit(MAKERS[name], tmp_path, 2, **options).checkpoint_callback.best_model_path
    resumed = fit(MAKERS[name], tmp_path, 4, checkpoint, **options)
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    assert_close(fit(in_memory, tmp_path, 4, checkpoint, **options).model.state_dict(), reference)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("background", [False, True])
def test_the_plug_in_fits_and_resumes(background, tmp_path):
    whole = fit(MAKERS["AdamW"], tmp_path, 4, enable_checkpointing=False).model.state_dict()
    plugins = [CheckpointIO(background=background)]
    first = fit(MAKERS["AdamW"], tmp_path, 2, plugins=plugins)
    assert names_in(tmp_path / "checkpoints") == ["epoch=1-step=8.ckpt"]
    path = first.checkpoint_callback.best_model_path
    for reader in (plugins, None):
        resumed = fit(
            MAKERS["AdamW"], tmp_path, 4, path, plugins=reader, enable_checkpointing=False
        )
        assert_equal(resumed.model.state_dict(), whole)

    with open(path, "r+b") as file:
        file.seek(file.read().index(bytes(first.model.layers[0].weight.detach().numpy())))
        file.write(b"oops")
    with pytest.raises(ferry.ChecksumError):
        fit(MAKERS["AdamW"], tmp_path, 4, path, plugins=plugins)


def before_background_writes(monkeypatch, action):
    write = _async_save.write_checkpoint
    monkeypatch.setattr(_async_save, "write_checkpoint", lambda *args: (action(), write(*args)))


@pytest.mark.parametrize("epochs", [2, 3], ids=["the last save", "an earlier one"])
def test_a_failed_background_save_fails_the_fit_and_keeps_the_old_one(
    epochs, tmp_path, monkeypatch
):
    def fail_the_second():
        if (tmp_path / "checkpoints/epoch=0-step=4.ckpt").exists():
            raise OSError(errno.ENOSPC, "the drive is full")

    before_background_writes(monkeypatch, fail_the_second)
    with pytest.raises(OSError, match="the drive is full"):
        fit(in_memory, tmp_path, epochs, plugins=[CheckpointIO(background=True)])
    assert names_in(tmp_path / "checkpoints") == ["epoch=0-step=4.ckpt"]


def test_the_old_checkpoint_stays_until_the_new_one_is_written(tmp_path, monkeypatch):
    plugin, may_write, weights = CheckpointIO(background=True), threading.Event(), torch.ones(3)
    before_background_writes(monkeypatch, lambda: may_write.wait(30))
    (tmp_path / "old").touch()
    plugin.save_checkpoint({"weights": weights}, tmp_path / "new")
    plugin.remove_checkpoint(tmp_path / "old")
    weights.zero_()
    pickle.loads(pickle.dumps(plugin)).teardown()
    assert (tmp_path / "old").exists() and not (tmp_path / "new").exists()
    may_write.set()
    assert_equal(plugin.load_checkpoint(tmp_path / "new"), {"weights": torch.ones(3)})
    assert names_in(tmp_path) == ["new"]


def test_a_save_after_the_fit_reports_its_own_failure(tmp_path):
    trainer = fit(in_memory, tmp_path, 1, plugins=[CheckpointIO(background=True)])
    with pytest.raises(IsADirectoryError):
        trainer.save_checkpoint(tmp_path / "checkpoints")


def test_the_save_before_a_requeue_is_waited_for(tmp_path):
    name = fit(in_memory, tmp_path, 1)._checkpoint_connector.hpc_save_path(tmp_path)
    os.mkdir(name)
    with pytest.raises(IsADirectoryError):
        CheckpointIO(background=True).save_checkpoint({}, name)


def test_under_the_switch_a_failure_of_lightnings_background_save_fails_the_fit(
    tmp_path, monkeypatch, switch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "the drive is full")

    monkeypatch.setattr("tensorferry.torch._zip.write_checkpoint", full)
    with pytest.raises(OSError, match="the drive is full"):
        fit(in_memory, tmp_path, 1, plugins=[lightning.pytorch.plugins.AsyncCheckpointIO()])
    assert names_in(tmp_path / "checkpoints") == []


@pytest.mark.parametrize("background", [False, True])
def test_the_plug_in_replaces_a_link_and_not_the_checkpoint_behind_it(background, tmp_path):
    plugin = CheckpointIO(background=background)
    plugin.save_checkpoint({"step": 1}, best := tmp_path / "best.ckpt")
    (last := tmp_path / "last.ckpt").symlink_to(best)
    plugin.save_checkpoint({"step": 2}, last)
    assert [plugin.load_checkpoint(path)["step"] for path in (best, last)] == [1, 2]


def test_the_plug_in_takes_lightnings_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    plugin = CheckpointIO()
    for path in ("a", "~/new/b", f"file://{tmp_path}/c", f"memory://{tmp_path.name}/d"):
        plugin.save_checkpoint({"path": path}, path)
        assert lightning.fabric.plugins.TorchCheckpointIO().load_checkpoint(path) == {"path": path}
        assert plugin.load_checkpoint(path) == {"path": path}
        plugin.remove_checkpoint(path)
        with pytest.raises(FileNotFoundError):
            plugin.load_checkpoint(path)
    with pytest.raises(TypeError, match="storage_options"):
        plugin.save_checkpoint({}, "a", storage_options={})
