"""LoRA through PEFT on a generated Llama that is frozen and streamed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.harness import generated_models, memory, options, report, timing
from benchmarks.harness.buffers import GIB, MIB
from benchmarks.suites.models import training
from tensorferry._native import parse_size
from tensorferry.transformers import from_pretrained

HEADER = ["Parameters, billions", "Seconds a step", "Read", "Written", "The process's peak, MiB"]


def adapted(model: Any) -> training.Step:
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, training.LEARNING_RATE)
    return lambda tokens: training.plain_step(model, optimizer, tokens)


def measure(folder: Path, size: int, arguments: argparse.Namespace) -> list[str]:
    transformers.logging.disable_progress_bar()
    step = adapted(from_pretrained(folder, memory_limit=arguments.memory_limit))
    run = training.Training(step, arguments.tokens)
    (samples,) = timing.interleave({0: run.contender}, rounds=arguments.rounds).values()
    moved = (f"{each:.2f}" for each in run.bytes_per_parameter(size))
    return [
        f"{size / 2e9:.2f}",
        f"{timing.seconds(samples):.1f}",
        *moved,
        f"{memory.peak() / MIB:,.0f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.models.lora", __doc__, rounds=2)
    add = parser.add_argument
    add("--size", type=parse_size, default=30 * 10**9, help="of the weights (default: 30 GB)")
    add("--memory-limit", type=parse_size, default=2 * GIB, help="default: 2 GiB")
    add("--tokens", type=options.count, default=4, help="a step (default: 4)")
    arguments = parser.parse_args(argv)
    with options.direct_scratch(arguments.dir) as folder:
        if not memory.fits(folder, on_disk=arguments.size, in_memory=2 * arguments.memory_limit):
            print(memory.DOES_NOT_FIT)
            return
        size = generated_models.write(generated_models.llama(arguments.size), folder)
        row = memory.in_fresh_process(measure, folder, size, arguments)
    print(f"{report.table(HEADER, [row])}\n\nBytes are for each parameter, and a step.")


if __name__ == "__main__":
    main()
