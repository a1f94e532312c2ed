"""Real DeepSpeed jobs on its CPU accelerator. Like a user's script, it never names tensorferry.

Usage: deepspeed_jobs.py DIRECTORY JOB... Each rank writes what it saw to DIRECTORY/rank<N>.json.
"""

import copy
import hashlib
import json
import os
import sys
import traceback
from pathlib import Path

import torch

# Old releases use this decorator as they are imported, and torch has dropped it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

import deepspeed
from deepspeed.ops import op_builder

STEPS = 4
LAYERS = 3

ADAMW = {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}}
SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
# Old releases take the step count of torch's Adam for a tensor to swap, and read past its end.
OPTIMIZER = SGD if deepspeed.__version__.startswith("0.15.") else ADAMW


def engine_for(
    folder, width, *, optimizer="cpu", pipelined=False, parameters="cpu", bias=True, **extra
):
    swap = {"nvme_path": str(folder / "swap")}
    pipeline = {"pipeline_read": pipelined, "pipeline_write": pipelined}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "optimizer": copy.deepcopy(OPTIMIZER),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 1,  # A group for each layer, so that the pipeline has stages.
            "reduce_bucket_size": 4 * width * width,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            "offload_optimizer": {"device": optimizer, "buffer_count": 16, **swap, **pipeline},
            "offload_param": {"device": parameters, "max_in_cpu": 0, **swap}
            | {"buffer_size": width * width + 1, "buffer_count": 8},
        },
        **extra,
    }
    # Swap files are named by this counter, which a job in a new process starts from zero.
    deepspeed.zero.Init.param_id = 0
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias) for _ in range(LAYERS)))
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train(engine, width, steps):
    losses = []
    for step in steps:
        seed = torch.Generator().manual_seed(100 * step + engine.global_rank)
        batch = torch.randn(4, width, generator=seed).bfloat16()
        loss = (engine(batch).float() - 1).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def odd_width():
    """Odd, and just wide enough for each rank's share of a layer to be swapped."""
    return 731 if os.environ["WORLD_SIZE"] == "1" else 1031


def swapped_bytes(folder, kind):
    return sum(file.stat().st_size for file in folder.glob(f"swap/*/{kind}/*/*.swp"))


def zero3(folder, width=None, **options):
    width = width or odd_width()
    engine = engine_for(folder, width, **options)
    losses = train(engine, width, range(STEPS))
    swapped = {kind: swapped_bytes(folder, kind) for kind in ("optimizer", "bfloat16params")}
    engine.destroy()
    return {"losses": losses, **swapped}


def resume(folder, width=None, *, other_steps=(), **options):
    width = width or odd_width()
    first = engine_for(folder, width, optimizer="nvme", **options)
    losses = train(first, width, range(STEPS // 2))
    first.save_checkpoint(folder / "checkpoint")
    first.destroy()
    second = engine_for(folder, width, optimizer="nvme", **options)
    train(second, width, other_steps)
    second.load_checkpoint(folder / "checkpoint")
    losses += train(second, width, range(STEPS // 2, STEPS))
    second.destroy()
    return {"losses": losses, "optimizer": swapped_bytes(folder, "optimizer")}


def describe(value):
    """Saved state in a form that JSON can hold and == can compare."""
    if isinstance(value, torch.Tensor):
        data = value.detach().flatten().view(torch.uint8).numpy()
        return f"tensor {value.dtype} {tuple(value.shape)} {hashlib.sha256(data).hexdigest()}"
    if isinstance(value, list | tuple):
        return [describe(each) for each in value]
    if isinstance(value, dict):
        return {str(key): describe(each) for key, each in value.items() if key != "ds_config"}
    return describe(vars(value)) if " at 0x" in repr(value) else repr(value)


def checkpoint(folder, writer=None, pin_backend="torch"):
    os.environ["DS_PIN_MEMORY_BACKEND"] = pin_backend
    try:
        engine = engine_for(folder, 301, checkpoint={"writer": writer})
        train(engine, 301, range(2))
        engine.save_checkpoint(folder, "tag")
        engine.destroy()
    finally:
        del os.environ["DS_PIN_MEMORY_BACKEND"]
    files = folder.glob(f"tag/*zero_pp_rank_{engine.global_rank}_*")
    state = describe({file.name: torch.load(file, weights_only=False) for file in files})
    name = type(engine.checkpoint_engine).__name__
    return {"engine": name, "state": state, "tensors": str(state).count("tensor torch.")}


FAST_WRITER = {"type": "fast", "io_buffer_size": 1 << 18}
JOBS = {
    "memory": zero3,
    "optimizer": lambda folder: zero3(folder, optimizer="nvme"),
    "pipelined": lambda folder: zero3(folder, optimizer="nvme", pipelined=True),
    "parameters": lambda folder: zero3(folder, parameters="nvme"),
    "both": lambda folder: zero3(folder, optimizer="nvme", parameters="nvme"),
    # DeepSpeed restores only the swap files of such a job: not the biases, which are too small
    # to swap, nor Adam's step count. So this one has no biases, and first steps on other data.
    "resume": lambda folder: resume(folder, bias=False, other_steps=[98, 99]),
    "memory_no_bias": lambda folder: zero3(folder, bias=False),
    "resume_768": lambda folder: resume(folder, 768),
    "both_768": lambda folder: zero3(folder, 768, optimizer="nvme", parameters="nvme"),
    "default_checkpoint": checkpoint,
    "fast_checkpoint": lambda folder: checkpoint(folder, FAST_WRITER, "native"),
    "fast_checkpoint_torch_pins": lambda folder: checkpoint(folder, FAST_WRITER),
}


def pretend_to_pin():
    """Old releases swap only from memory that the accelerator has pinned, as a GPU's does."""
    accelerator = deepspeed.accelerator.get_accelerator()
    handle = op_builder.AsyncIOBuilder().load().aio_handle()

    def pin_memory(tensor, align_bytes=1):
        locked = handle.new_cpu_locked_tensor(tensor.numel(), tensor)
        return locked.view(tensor.shape).copy_(tensor)

    accelerator.pin_memory, accelerator.is_pinned = pin_memory, handle.is_pinned


def main():
    directory, *names = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    torch.set_num_threads(1)
    # DeepSpeed would compile a shared-memory collective, which gloo can do without.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    results = {"version": deepspeed.__version__}
    results["loader"] = op_builder.AsyncIOBuilder.load.__module__
    for name in names:
        if name == "pretend_to_pin":
            pretend_to_pin()
            continue
        try:
            results[name] = JOBS[name](Path(directory, name))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1].name
            results[name] = {"error": repr(error), "in": where, "trace": traceback.format_exc()}
    Path(directory, f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
