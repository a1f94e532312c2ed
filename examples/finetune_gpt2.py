"""Fine-tune GPT-2 in a plain PyTorch loop, with AdamW's state on disk, or the weights too."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorferry.optim import AdamW
from tensorferry.transformers import from_pretrained

ROOT = Path(__file__).resolve().parents[1]


def make_model(arguments: argparse.Namespace) -> Any:
    if arguments.in_memory or not arguments.model_memory_limit:
        return AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
    return from_pretrained(
        arguments.model,
        memory_limit=arguments.model_memory_limit,
        device=arguments.device,
        swap_dir=arguments.swap_dir,
    )


def make_optimizer(model: Any, arguments: argparse.Namespace) -> torch.optim.Optimizer:
    if arguments.in_memory:
        return torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    return AdamW(
        model.parameters(),
        lr=arguments.lr,
        swap_dir=arguments.swap_dir,
        memory_limit=arguments.memory_limit,
        state_dtype=arguments.state_dtype,
    )


def train(arguments: argparse.Namespace) -> Iterator[float]:
    """Yield each step's loss."""
    text = arguments.text.read_text(encoding="utf-8")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    )
    if len(tokens) < arguments.length:
        raise ValueError(f"{arguments.text} has {len(tokens)} tokens, fewer than --length")
    passages = tokens.unfold(0, arguments.length, 1)

    model = make_model(arguments).train()
    if arguments.length > (most := model.config.max_position_embeddings):
        raise ValueError(f"--length can be at most {most} for {arguments.model}")
    optimizer = make_optimizer(model, arguments)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

    torch.manual_seed(0)
    for _ in range(arguments.steps):
        batch = passages[torch.randint(len(passages), (arguments.batch,))].to(arguments.device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune_gpt2", description=__doc__)
    add = parser.add_argument
    add("--swap-dir", nargs="+", default=["."], help="a directory on each drive (default: here)")
    add("--memory-limit", default="256M", help="memory for the optimizer (default: 256M)")
    add("--model-memory-limit", help="keep weights and gradients on disk too, with this memory")
    add("--state-dtype", default="float32", choices=["float32", "bfloat16", "int8"])
    add("--in-memory", action="store_true", help="use torch.optim.AdamW, for the same losses")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, default=ROOT / "LICENSE", help="what to learn (default: LICENSE)")
    add("--steps", type=int, default=20, help="default: 20")
    add("--batch", type=int, default=2, help="passages a step (default: 2)")
    add("--length", type=int, default=64, help="tokens a passage (default: 64)")
    add("--lr", type=float, default=1e-4, help="default: 1e-4")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.batch, arguments.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    start = time.monotonic()
    try:
        for step, loss in enumerate(train(arguments), 1):
            print(f"step {step:3}  loss {loss:.4f}  {time.monotonic() - start:6.1f} s", flush=True)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
