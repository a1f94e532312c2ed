"""Move a GPU tensor to and from a drive, beside KvikIO, safetensors and a copy through the host."""

import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

import tensorferry as ferry
import tensorferry.torch
from benchmarks.harness import buffers, disk, options, report, timing
from benchmarks.harness.buffers import GIB, MIB
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender, Sample
from tensorferry._native import parse_size

DRIVE = "drive alone"
LINK = "PCIe alone"
KVIKIO = "KvikIO"


class Method(NamedTuple):
    """`load` returns the tensor that it filled: the one that it is given, or a new one."""

    save: Callable[[Tensor, Path], object]
    load: Callable[[Tensor, Path], Tensor]
    on_host: bool = False


def with_engine(engine: ferry.Engine, *, on_host: bool = False) -> Method:
    def save(tensor: Tensor, path: Path) -> None:
        with ferry.File(path, "w", engine=engine) as file:
            file.write(tensor)

    return Method(save, lambda tensor, path: ferry.read(path, tensor, engine=engine), on_host)


def with_kvikio() -> Method:
    import kvikio

    def save(tensor: Tensor, path: Path) -> None:
        with kvikio.CuFile(path, "w") as file:
            file.write(tensor)

    def load(tensor: Tensor, path: Path) -> Tensor:
        with kvikio.CuFile(path, "r") as file:
            file.read(tensor)
        return tensor

    return Method(save, load)


def as_safetensors(
    save_file: Callable[..., object], load_file: Callable[..., dict[str, Tensor]]
) -> Method:
    return Method(
        lambda tensor, path: save_file({"data": tensor}, path),
        lambda tensor, path: load_file(path, device=str(tensor.device))["data"],
    )


def load_through_host(tensor: Tensor, path: Path) -> Tensor:
    host = torch.empty(tensor.shape, dtype=tensor.dtype)
    with path.open("rb") as file:
        file.readinto(host.numpy().data)
    return tensor.copy_(host)


def choose_methods(tensor: Tensor, directory: Path) -> tuple[dict[str, Method], dict[str, str]]:
    """Those that can run here, and why the others can't."""
    methods = {
        DRIVE: with_engine(ferry.Engine(), on_host=True),
        "tensorferry, staged": with_engine(ferry.Engine(gds=False)),
    }
    absent = {}
    try:
        direct = with_engine(ferry.Engine(gds=True))
        direct.save(tensor[:MIB], directory / "probe")
        methods["tensorferry, GPUDirect"] = direct
    except OSError as error:
        absent["GPUDirect"] = str(error)
    if importlib.util.find_spec("kvikio"):
        methods[KVIKIO] = with_kvikio()
    else:
        absent[KVIKIO] = "not installed"
    methods["tensorferry.torch"] = as_safetensors(
        tensorferry.torch.save_file, tensorferry.torch.load_file
    )
    methods["safetensors"] = as_safetensors(
        safetensors.torch.save_file, safetensors.torch.load_file
    )
    methods["through the host"] = Method(
        lambda tensor, path: path.write_bytes(tensor.cpu().numpy().data), load_through_host
    )
    return methods, absent


class Race:
    """Every save ends with an fsync, and every load starts cold. All bytes are checked."""

    def __init__(self, directory: Path, size: int, device: torch.device) -> None:
        self._path = directory / "data"
        self._expected = buffers.huge_buffer(size)
        self._host = torch.from_numpy(buffers.huge_buffer(size))
        self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self._pinned = torch.empty(size, dtype=torch.uint8)
        if self.tensor.is_cuda:
            self._pinned = self._pinned.pin_memory()
        self._editions = itertools.count()
        self.is_direct = disk.takes_direct_io(directory)
        self._before_saves = self._before_loads = lambda: disk.settle(directory)
        if self.is_direct:
            lead_in = disk.LeadIn(directory, max(MIB, size // 4 // MIB * MIB))
            self._before_saves, self._before_loads = lead_in.for_writes, lead_in.for_reads

    def run(self, methods: dict[str, Method], saves: bool, rounds: int) -> dict[str, list[Sample]]:
        contenders = {name: self._contender(method, saves) for name, method in methods.items()}
        source, target = (self.tensor, self._pinned) if saves else (self._pinned, self.tensor)
        link = Contender(lambda: self._synchronized(target.copy_(source)))
        lead_in = self._before_saves if saves else self._before_loads
        return timing.interleave({LINK: link} | contenders, rounds=rounds, before_each=lead_in)

    def _synchronized(self, tensor: Tensor) -> Tensor:
        if self.tensor.is_cuda:
            torch.cuda.synchronize(self.tensor.device)
        return tensor

    def _contender(self, method: Method, saves: bool) -> Contender:
        tensor = self._host if method.on_host else self.tensor
        loaded: list[Tensor] = []

        def fill() -> None:
            buffers.fill(self._expected, next(self._editions))
            self._synchronized(tensor.copy_(torch.from_numpy(self._expected)))

        def save() -> None:
            method.save(tensor, self._path)
            disk.fsync(self._path)

        def forget() -> None:
            self._synchronized(tensor.zero_())
            disk.drop_cache(self._path)

        def load() -> None:
            loaded.append(self._synchronized(method.load(tensor, self._path)))

        def check() -> None:
            if not buffers.same(loaded.pop().cpu().numpy(), self._expected):
                raise WrongBytesError(f"{self._path} did not come back as it was saved")
            self._path.unlink()

        steps, timed = [fill, save, forget, load, check], 1 if saves else 3
        return Contender(steps[timed], in_turn(steps[:timed]), in_turn(steps[timed + 1 :]))


def in_turn(steps: Sequence[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [step() for step in steps]


def rows(samples: dict[str, list[Sample]], size: int) -> Iterator[list[str]]:
    pairs = zip(samples[DRIVE], samples[LINK], strict=True)
    limit = [max(pair, key=lambda sample: sample.seconds) for pair in pairs]
    for name, each in samples.items():
        peer = f"{timing.speed_ratio(each, samples[KVIKIO]):.2f}" if KVIKIO in samples else "-"
        speed = timing.gb_per_s(each, size)
        yield [name, f"{speed:.2f}", f"{timing.speed_ratio(each, limit):.2f}", peer]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.gpu", __doc__, rounds=3)
    parser.add_argument("--size", type=parse_size, default=GIB, help="whole MiB (1G)")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    arguments = parser.parse_args(argv)
    size, device = arguments.size, arguments.device
    if size < MIB or size % MIB:
        parser.error("--size must be whole MiB")
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("CUDA is missing: torch finds no GPU")

    with disk.scratch_directory(arguments.dir) as directory, contextlib.ExitStack() as stack:
        race = Race(directory, size, device)
        setup = report.machine(directory, ["tensorferry", "torch", "safetensors"])
        if not race.is_direct:
            setup["Direct I/O"] = "none here, so loads may come from memory"
        if device.type == "cuda":
            setup["GPU"] = torch.cuda.get_device_name(device)
            stack.enter_context(ferry.registered(race.tensor))
        methods, absent = choose_methods(race.tensor, directory)
        for title, saves in (("Save", True), ("Load", False)):
            header = [f"{title} {size // MIB} MiB", "GB/s", "x the slower alone", "x KvikIO"]
            samples = race.run(methods, saves, arguments.rounds)
            print(report.table(header, list(rows(samples, size))), end="\n\n", flush=True)
    for name, value in (setup | absent).items():
        print(f"- {name}: {value}")


if __name__ == "__main__":
    main()
