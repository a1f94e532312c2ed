"""A transformers model, and a Trainer that has taken one step with it."""

import contextlib
import math
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import state_dicts


def llama(size: int, dtype: torch.dtype) -> Any:
    """With about `size` bytes of random weights, in about 16 layers."""
    import transformers

    transformers.logging.disable_progress_bar()
    items = size / dtype.itemsize
    width = max(64, round(math.sqrt(items / 320) / 64) * 64)
    config = transformers.LlamaConfig(
        vocab_size=32 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=max(1, round(items / width**2 / 16) - 4),
        num_attention_heads=width // 64,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(dtype)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(1)
    noise = torch.randn(4 << 20, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(dtype)
    for number, weight in enumerate(model.state_dict().values()):
        for place, part in enumerate(weight.view(-1).split(len(noise) // 2)):
            part.copy_(noise[(1021 * number + place) % (len(noise) // 2) :][: len(part)])
    return model


def trainer(model: Any, optimizer: torch.optim.Optimizer, output: Path) -> Any:
    import transformers

    arguments = transformers.TrainingArguments(
        output, max_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, use_cpu=True
    )
    examples = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))]
    made = transformers.Trainer(
        model, arguments, train_dataset=examples, optimizers=(optimizer, None)
    )
    with contextlib.redirect_stdout(sys.stderr):
        made.train()
    return made


def moments(states: Any) -> state_dicts.State:
    """Of an AdamW's states, in the order of its parameters."""
    return {
        f"{number}.{key}": state[key]
        for number, state in enumerate(states)
        for key in ("exp_avg", "exp_avg_sq")
    }
