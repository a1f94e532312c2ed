"""Trainer on two gloo ranks with a streamed model, beside one rank with both batches in memory."""

import os
from pathlib import Path

import pytest
import tiny_models
import torch
import torch.distributed as dist
from support import require, run_two_ranks
from tiny_models import assert_same_weights, is_streamed, transformers

from tensorferry.optim import AdamW
from tensorferry.torch import DiskTensor, load_file, save_file
from tensorferry.transformers import from_pretrained

EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(192).view(24, 8) % 89 + 3]


def altered(model, seed):
    """With a layer in memory that is new, and a streamed weight that has changed."""
    torch.manual_seed(seed)
    model.lm_head = torch.nn.Linear(*model.lm_head.weight.shape[::-1], bias=False)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3] += torch.rand(())
    return model


def with_adapter(model, seed):
    peft = require("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def train(model, folder, batch, resume=None, **options):
    """Gives each step's norm before clipping."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        save_steps=1,
        logging_steps=1,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        use_cpu=True,
        report_to="none",
        **options,
    )
    optimizer = AdamW(model.parameters(), lr=0.01, eps=1e-3, swap_dir=folder.parent)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=EXAMPLES, optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume)
    return [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]


def run_rank(rank, folder):
    folder = Path(folder)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=2, rank=int(rank))

    def trained(change, name, resume=None):
        model = from_pretrained(folder / "model", memory_limit="500K", swap_dir=folder)
        model = change(model, seed=int(rank))
        norms = train(model, folder / name, 2, resume, ddp_backend="gloo")
        assert is_streamed(model)
        save_file(model.state_dict(), folder / f"{name}-{rank}")
        torch.save(norms, folder / f"{name}-{rank}.norms")
        return model

    first = trained(altered, "altered")
    assert isinstance(first.model.norm.weight, DiskTensor)
    assert_same_weights(trained(altered, "resumed", str(folder / "altered/checkpoint-1")), first)
    trained(with_adapter, "with_adapter")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_ranks_train_as_one_with_both_batches_and_resume_to_the_same_bits(tmp_path):
    require("accelerate"), require("peft")
    tiny_models.make("llama").save_pretrained(tmp_path / "model")
    run_two_ranks("test_streamed_trainer_ranks", tmp_path)
    for change in (altered, with_adapter):
        name = change.__name__
        model = change(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), 0)
        norms = train(model, tmp_path / f"{name}-resident", 4)
        assert min(norms) > 0.1
        torch.testing.assert_close(
            torch.load(tmp_path / f"{name}-0.norms"), norms, rtol=1e-4, atol=0
        )
        first, second = (load_file(tmp_path / f"{name}-{rank}") for rank in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        torch.testing.assert_close(first, dict(model.state_dict()), rtol=0, atol=1e-5)
