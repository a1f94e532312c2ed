"""Ways to run a language model from its folder, and the drive's limit on the same file."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders.limit import SEQUENTIAL, Limit, Settings
from benchmarks.harness import buffers, disk, memory, timing
from benchmarks.harness.tasks import Run, Task, Work
from benchmarks.harness.timing import Contender, Sample


def resident(folder: Path) -> Any:
    return _unmapped(transformers.AutoModelForCausalLM.from_pretrained(folder))


def offloaded(folder: Path, memory_limit: int, offload_folder: Path) -> Any:
    """By accelerate, which keeps the layers that fit and maps the others as they are called."""
    placement = {"device_map": "auto", "max_memory": {"cpu": memory_limit}}
    load = transformers.AutoModelForCausalLM.from_pretrained
    return _unmapped(load(folder, **placement, offload_folder=offload_folder))


def _unmapped(model: Any) -> Any:
    """transformers leaves weights as views of the file, whose cache then can't be dropped."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def bytes_read() -> int:
    """From drives, by all our threads, as the kernel counts them."""
    return memory.proc_number("/proc/self/io", "read_bytes")


class Passes:
    """Turns of one or more passes, each with the files' cache dropped. Samples are for one pass.

    With `lead_in`, an untimed pass comes straight before, so that what is read ahead during a
    pause gains nothing.
    """

    def __init__(
        self, model: Any, folder: Path, *, tokens: int = 1, count: int = 1, lead_in: bool = False
    ) -> None:
        self._model, self._files = model, weight_files(folder)
        self._tokens, self._count, self._lead_in = tokens, count, lead_in
        self.logits: list[torch.Tensor] = []  # of each turn's last pass, the warm-up's too
        self.bytes_read: list[float] = []  # in a pass, likewise

    def contender(self) -> Contender:
        return Contender(self._turn)

    def _turn(self) -> Sample:
        if self._lead_in:
            self._pass(self._count)
        before = bytes_read()
        samples, logits = zip(*map(self._pass, reversed(range(self._count))), strict=True)
        self.bytes_read.append((bytes_read() - before) / self._count)
        self.logits.append(logits[-1])
        return Sample(
            sum(each.seconds for each in samples) / self._count,
            sum(each.cpu_seconds for each in samples) / self._count,
        )

    def _pass(self, remaining: int) -> tuple[Sample, torch.Tensor]:
        """A turn's last pass has the same input for all contenders."""
        seed = torch.Generator().manual_seed(1000 * len(self.logits) + remaining)
        tokens = torch.randint(self._model.config.vocab_size, (1, self._tokens), generator=seed)
        for file in self._files:
            disk.drop_cache(file)
        logits = []
        with torch.no_grad():
            sample = timing.timed(lambda: logits.append(self._model(tokens).logits[0, -1]))
        return sample, logits[0]


def read_at_the_limit(limit: Limit, path: Path, most: int) -> tuple[Contender, int]:
    """Reading a file into one buffer, up to a GiB at a time, and how many bytes that is."""
    size = max(min(path.stat().st_size, most), buffers.PAGE) // buffers.PAGE * buffers.PAGE
    buffer = buffers.huge_buffer(min(size, buffers.GIB))

    def part(settings: Settings, start: int) -> Run:
        end = min(size, start + buffer.size)
        offsets = tuple(range(start, end, settings.block_size))
        return limit.plan(settings, buffer, Task(Work.READ, path, end - start, offsets))

    trials = {settings: Contender(part(settings, 0)) for settings in SEQUENTIAL}
    best = timing.fastest(trials, before_each=timing.nothing)
    parts = [part(best, start) for start in range(0, size, buffer.size)]
    return Contender(lambda: [run() for run in parts], prepare=parts[-1]), size


def beside_a_pass(reading: Contender, model: Any) -> Contender:
    """Perfect overlap: neither waits for the other, and they share only the machine."""

    def run() -> None:
        with ThreadPoolExecutor(1) as pool, torch.no_grad():
            read = pool.submit(reading.run)
            model(torch.tensor([[1]]))
            read.result()

    return Contender(run, reading.prepare)
