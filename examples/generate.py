"""Generate text with GPT-2 in a quarter of its size, beside the drive's limit."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders import models
from benchmarks.contenders.limit import Limit
from benchmarks.harness import disk, generated_models, memory, options, report, timing
from examples import hub
from examples.gpt2 import MODEL, WEIGHTS
from tensorferry.transformers import from_pretrained

FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
SIZE = 548_000_000
PROMPT = "The best way to learn a language is"
TOKENS = 24


def fetch(folder: Path) -> Any:
    """Put a model on the drive that is to be measured. Return its tokenizer, if it has one."""
    print(f"\nFetching {MODEL} ...", flush=True)
    try:
        files = [hub.download(MODEL, name) for name in (*FILES, WEIGHTS)]
    except hub.UnavailableError as error:
        print(f"Offline, it seems ({error}).\nUsing generated weights, which have nothing to say.")
        generated_models.write(generated_models.llama(SIZE), folder)
        return None
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return transformers.AutoTokenizer.from_pretrained(folder)


def answer(model: Any, prompt: torch.Tensor, count: int) -> list[int]:
    settings = {"min_new_tokens": count, "max_new_tokens": count, "no_repeat_ngram_size": 2}
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **settings
    )
    return list(output[0, -count:].tolist())


def run(folder: Path, rounds: int) -> bool:
    """Return whether the tokens are those of the model in memory."""
    tokenizer, weights = fetch(folder), folder / WEIGHTS
    prompt = torch.tensor([tokenizer.encode(PROMPT) if tokenizer else [3, 4, 5]])
    size = weights.stat().st_size
    expected = answer(models.resident(folder), prompt, TOKENS)
    disk.drop_cache(weights)
    memory.forget_freed()
    before = memory.resident()
    memory.reset_peak()

    model = from_pretrained(folder, memory_limit=size // 4)
    tokens = answer(model, prompt, TOKENS)

    growth = memory.peak() - before
    if tokens != expected:
        return False
    if tokenizer:
        print(f"\n{PROMPT}{tokenizer.decode(tokens, skip_special_tokens=True)} ...")
    print(f"\nAll {TOKENS} tokens are those of the model in memory.\n")
    lines = [["Peak memory", f"{growth / 1e6:.0f} MB, with a limit of {size // 4 / 1e6:.0f} MB"]]
    lines += speed(model, folder, rounds)
    print(report.table(["Model", f"{size / 1e6:.0f} MB"], lines))
    return True


def speed(model: Any, folder: Path, rounds: int) -> list[list[str]]:
    passes = models.Passes(model, folder, count=4, lead_in=True)
    contenders = {"ours": passes.contender()}
    if disk.takes_direct_io(folder):
        contenders["limit"], size = models.read_at_the_limit(Limit(), folder / WEIGHTS, SIZE)
    samples = timing.interleave(contenders, rounds=rounds)
    seconds, read = timing.seconds(samples["ours"]).median, passes.bytes_read[-1]
    rate, share = read / seconds / 1e9, "needs direct I/O"
    if "limit" in samples:
        most = timing.gb_per_s(samples["limit"], size).median
        share = f"{rate / most:.0%} of {most:.2f} GB/s"
    return [
        ["Tokens a second", f"{1 / seconds:.1f}"],
        ["Read for each", f"{read / 1e6:.0f} MB, at {rate:.2f} GB/s"],
        ["Share of the drive's limit", share],
    ]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = options.parser("examples.generate", __doc__, rounds=4).parse_args(argv)
    transformers.logging.disable_progress_bar()
    try:
        with disk.scratch_directory(arguments.dir) as folder:
            if run(folder, arguments.rounds):
                return 0
        problem = "the tokens are not those of the model in memory"
    except (OSError, EOFError) as error:
        problem = str(error)
    print(f"FAILED: {problem}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
