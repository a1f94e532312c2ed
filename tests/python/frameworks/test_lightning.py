"""Plain Lightning training, on both optimizers."""

import pytest
import torch
from adamw_support import assert_close, assert_equal
from support import require

from tensorferry.optim import AdamW, offload
from tensorferry.torch import DiskTensor

lightning = require("lightning")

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
@pytest.mark.filterwarnings("ignore:::lightning")
def test_fit_and_resume(name, options, tmp_path):
    reference = fit(in_memory, tmp_path, 4, **options).model.state_dict()
    whole = fit(MAKERS[name], tmp_path, 4, **options)
    assert_close(whole.model.state_dict(), reference)
    assert all(type(state["exp_avg"]) is DiskTensor for state in whole.optimizers[0].state.values())

    checkpoint = fit(MAKERS[name], tmp_path, 2, **options).checkpoint_callback.best_model_path
    resumed = fit(MAKERS[name], tmp_path, 4, checkpoint, **options)
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    assert_close(fit(in_memory, tmp_path, 4, checkpoint, **options).model.state_dict(), reference)
