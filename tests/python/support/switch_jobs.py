"""Real jobs, written without a thought of tensorferry.

Usage: switch_jobs.py FOLDER SOURCE. Each job runs whole in FOLDER, and then again from what it
saved in SOURCE, which may be the same. Each is forked, so the frameworks are imported only once.
"""

import hashlib
import json
import logging
import multiprocessing
import os
import socket
import sys
from functools import partial
from pathlib import Path

import accelerate
import deepspeed
import lightning
import peft
import torch
import torch.distributed.checkpoint as dcp
from diffusers import UNet2DModel
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

TOKENS = torch.arange(32 * 8).view(32, 8) * 7 % 61
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def digest(tensors):
    parts = (tensors[name].detach().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def gpt(seed=0, dropout=0.1):
    torch.manual_seed(seed)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


def lora():
    options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt(), options)


def trainer(folder, source, make=gpt):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=6,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
    )
    job = Trainer(make(), arguments, train_dataset=ROWS, eval_dataset=ROWS[:4])
    job.train(resume_from_checkpoint=source and str(source / "checkpoint-4"))
    losses = [each["loss"] for each in job.state.log_history if "loss" in each]
    return losses, job.model.state_dict()


def accelerated(folder, source):
    accelerator = accelerate.Accelerator(cpu=True)
    model = gpt(seed=bool(source))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    if source:
        accelerator.load_state(source)
    losses = []
    for step in range(2 if source else 0, 4):
        loss = model(batch := TOKENS[step + accelerator.process_index :: 8], labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 1:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return losses, model.state_dict()


class Lit(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.model, self.losses = gpt(seed, dropout=0), []

    def training_step(self, batch, index):
        loss = self.model(batch, labels=batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def lit(folder, source):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    job = lightning.Trainer(
        accelerator="cpu",
        devices=2 if "RANK" in os.environ else 1,
        strategy="ddp" if "RANK" in os.environ else "auto",
        max_epochs=2,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(TOKENS, batch_size=8)
    job.fit(module := Lit(bool(source)), batches, ckpt_path=source and source / "epoch=0.ckpt")
    return module.losses, module.state_dict()


def pretrained(folder, source):
    if source:
        model = GPT2LMHeadModel.from_pretrained(source)
    else:
        (model := gpt().eval()).save_pretrained(folder, max_shard_size="10KB")
    return [model(TOKENS, labels=TOKENS).loss.item()], model.state_dict()


def adapter(folder, source):
    if source:
        model = peft.PeftModel.from_pretrained(gpt(), source)
    else:
        model = lora().eval()
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter)
        model.save_pretrained(folder)
    return [model(TOKENS, labels=TOKENS).loss.item()], model.state_dict()


def diffusion(folder, source, **options):
    if source:
        model = UNet2DModel.from_pretrained(source, use_safetensors=not options)
    else:
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        model = UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks).eval()
        model.save_pretrained(folder, **options)
    return [model(torch.ones(1, 3, 8, 8), 1).sample.square().mean().item()], model.state_dict()


def distributed(folder, source):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    state = {f"rank {rank}": gpt(rank + 2 * bool(source)).lm_head.weight.detach()}
    (dcp.load if source else dcp.save)(state, checkpoint_id=source or folder)
    return [state[f"rank {rank}"].sum().item()], state


def sharded(folder, source):
    """With the storages named, as accelerate and Lightning do for FSDP."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    state = {
        "weight": distribute_tensor(gpt(bool(source)).lm_head.weight.detach(), mesh, [Shard(0)])
    }
    if source:
        dcp.load(state, storage_reader=dcp.FileSystemReader(source))
    else:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder))
    shard = state["weight"].to_local()
    return [shard.sum().item()], {"weight": shard}


JOBS = {
    "trainer": (trainer, 1),
    "trainer with peft": (partial(trainer, make=lora), 1),
    "trainer on two ranks": (trainer, 2),
    "accelerate": (accelerated, 1),
    "accelerate on two ranks": (accelerated, 2),
    "lightning": (lit, 1),
    "lightning on two ranks": (lit, 2),
    "transformers": (pretrained, 1),
    "peft": (adapter, 1),
    "diffusers": (diffusion, 1),
    "diffusers with pickles": (partial(diffusion, safe_serialization=False), 1),
    "dcp on two ranks": (distributed, 2),
    "shards on two ranks": (sharded, 2),
}


def run_rank(name, folder, source, rank, port):
    job, ranks = JOBS[name]
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
    log = logging.getLogger("tensorferry")
    log.setLevel(logging.DEBUG)
    log.addHandler(logging.FileHandler(folder / f"{name}.log"))
    results = {}
    for run, start in [("whole", None), ("resumed", source / name / "whole")]:
        losses, state = job(folder / name / run, start)
        results[run] = {"losses": losses, "weights": digest(state)}
    (folder / f"{name}.{rank}.json").write_text(json.dumps(results))


def main(folder, source):
    (folder / "deepspeed").write_text(deepspeed.ops.op_builder.AsyncIOBuilder.load.__module__)
    fork = multiprocessing.get_context("fork")
    for name, (_, ranks) in JOBS.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        children = [
            fork.Process(target=run_rank, args=(name, folder, source, rank, port))
            for rank in range(ranks)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join(60)
            child.kill()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
