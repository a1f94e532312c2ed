"""Jobs that checkpoint a large optimizer state, and resume. Prints how far memory rose.

Usage: large_jobs.py FOLDER MIB_OF_STATE JOB...
"""

import contextlib
import ctypes
import gc
import json
import re
import shutil
import sys
import threading
from pathlib import Path

import torch

from tensorferry.optim import AdamW, offload

LIMIT_MIB = 48
LAYER = 1 << 20  # Elements, which have 8 MiB of state.
EXAMPLES = [{"x": torch.tensor([float(n + 1)])} for n in range(2)]


def anonymous_mib():
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) >> 10


@contextlib.contextmanager
def watching(rises, name):
    """The kernel keeps no peak of anonymous memory, so a thread samples it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [anonymous_mib()], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(anonymous_mib())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    rises[name] = max(*samples, anonymous_mib()) - samples[0]


class Model(torch.nn.Module):
    def __init__(self, state_mib):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(LAYER) for _ in range(state_mib // 8))

    def forward(self, x):
        return {"loss": sum(each.sum() * (x.sum() + n) for n, each in enumerate(self.weights))}


def make_optimizer(kind, model, folder):
    options = {"swap_dir": folder, "memory_limit": LIMIT_MIB << 20}
    if kind == "AdamW":
        return AdamW(model.parameters(), **options)
    return offload(torch.optim.AdamW(model.parameters()), **options)


def summary(optimizer):
    tensors = (each for state in optimizer.state.values() for _, each in sorted(state.items()))
    return [float(each.sum()) for each in tensors]


def with_accelerate(folder, model, make, rises):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, make(model))
    accelerator.backward(model(**EXAMPLES[0])["loss"])
    optimizer.step()
    saved = summary(optimizer)
    with watching(rises, "saving"):
        accelerator.save_state(folder)
    optimizer.step()
    accelerator._models.clear()  # The weights' own file is not what is measured.
    with watching(rises, "resuming"):
        accelerator.load_state(folder)
    return saved, summary(optimizer)


def with_trainer(folder, model, make, rises):
    import transformers

    class Trainer(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            summaries.append(summary(self.optimizer))
            with watching(rises, "saving"):
                super()._save_checkpoint(*args, **kwargs)

        def _load_optimizer_and_scheduler(self, checkpoint):
            with watching(rises, "resuming"):
                super()._load_optimizer_and_scheduler(checkpoint)
            if checkpoint:
                summaries.append(summary(self.optimizer))

    summaries = []
    for resume, steps in ((False, 1), (True, 2)):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            save_strategy="no" if resume else "steps",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, train_dataset=EXAMPLES, optimizers=(make(model), None))
        trainer.train(resume_from_checkpoint=resume)
    return summaries


def with_lightning(folder, model, make, rises, plugins=()):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return make(self.model)

    def fit(checkpoint):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=1, enable_checkpointing=False, plugins=[*plugins], **quiet
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(EXAMPLES), ckpt_path=checkpoint)
        return trainer

    first = fit(None)
    with watching(rises, "saving"):
        first.save_checkpoint(folder / "last.ckpt")
        first.strategy.checkpoint_io.teardown()
    with watching(rises, "resuming"):
        second = fit(folder / "last.ckpt")
    return [summary(each.optimizers[0]) for each in (first, second)]


def with_plug_in(*arguments, background=False):
    from tensorferry.lightning import CheckpointIO

    return with_lightning(*arguments, [CheckpointIO(background=background)])


JOBS = {
    "accelerate": with_accelerate,
    "Trainer": with_trainer,
    "Lightning": with_lightning,
    "plug-in": with_plug_in,
    "background": lambda *arguments: with_plug_in(*arguments, background=True),
}


def run(folder, state_mib, job):
    """A job is a framework and an optimizer, such as Trainer:AdamW."""
    framework, kind = job.split(":")
    rises, output = {}, folder / "checkpoints"
    model = Model(state_mib)
    saved, resumed = JOBS[framework](
        output, model, lambda m: make_optimizer(kind, m, folder), rises
    )
    shutil.rmtree(output)
    assert saved == resumed and len(saved) == 3 * state_mib // 8
    return rises


def main(folder, state_mib, *jobs):
    print(json.dumps({job: run(Path(folder), int(state_mib), job) for job in jobs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
