"""How soon a streamed model starts, and the most memory that it takes."""

import time
from pathlib import Path

import torch
import transformers

from benchmarks.contenders import models
from benchmarks.harness import disk, generated_models, memory
from benchmarks.harness.buffers import MIB
from tensorferry.transformers import from_pretrained

HEADER = ["Model", "Limit, MiB", "Peak growth, MiB", "Seconds to load", "Seconds a token"]
_TOKENS = 3


def _generate(model: transformers.PreTrainedModel) -> None:
    model.generate(torch.tensor([[1]]), min_new_tokens=_TOKENS, max_new_tokens=_TOKENS)


def _measure(folder: Path, tiny: Path, memory_limit: int) -> tuple[int, float, float]:
    # transformers imports much of itself on first use. Its own loader sets that off.
    transformers.logging.disable_progress_bar()
    _generate(models.resident(tiny))
    for file in models.weight_files(folder):
        disk.drop_cache(file)
    memory.forget_freed()
    before = memory.resident()
    memory.reset_peak()

    start = time.perf_counter()
    model = from_pretrained(folder, memory_limit=memory_limit)
    loaded = time.perf_counter()
    _generate(model)
    return memory.peak() - before, loaded - start, (time.perf_counter() - loaded) / _TOKENS


def line(folder: Path, size: int, memory_limit: int) -> list[str]:
    generated_models.write(generated_models.llama(1), tiny := folder / "tiny")
    growth, loading, token = memory.in_fresh_process(_measure, folder, tiny, memory_limit)
    sizes = [f"{count / MIB:,.0f}" for count in (memory_limit, growth)]
    return [f"{size / 1e9:.3g} GB", *sizes, f"{loading:.2f}", f"{token:.2f}"]
