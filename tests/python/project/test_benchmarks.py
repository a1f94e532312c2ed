"""The benchmarks are fair and check their results. Speeds themselves are never asserted."""

import collections
import errno
import itertools
import json
import os
import zlib
from pathlib import Path

import pytest
from support import require

from benchmarks import __main__ as everything
from benchmarks.contenders import fio, limit
from benchmarks.harness import buffers, chart, tasks, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import Task, Work, Workspace, WrongBytesError
from benchmarks.harness.timing import Contender, Sample
from benchmarks.suites import rest, scale, sizes, tuning
from benchmarks.suites.transfers import __main__ as transfers

SIZE = 8 * MIB


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path, SIZE)


@pytest.fixture(params=["uring", "threads"])
def bare(request, tmp_path):
    if request.param == "threads":
        return limit.Limit(tmp_path / "absent.so")
    loop = limit.Limit()
    if not loop.uses_uring:
        assert limit.LIBRARY.exists() or os.environ.get("CI") != "true"
        pytest.skip(loop.method)
    return loop


@pytest.mark.parametrize("count", range(2, 8))
def test_every_contender_gets_every_place_and_predecessor_equally(count):
    orders = [timing.turn_order(count, index) for index in range(2 * count)]
    places = collections.Counter(pair for order in orders for pair in enumerate(order))
    neighbours = collections.Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert places == dict.fromkeys(itertools.product(range(count), repeat=2), 2)
    assert neighbours == dict.fromkeys(itertools.permutations(range(count), 2), 2)


def test_steps_run_in_order_and_the_warm_up_is_dropped():
    steps = []

    def run():
        steps.append("run")
        return Sample(steps.count("run"), 0)

    only = Contender(run, lambda: steps.append("prepare"), lambda: steps.append("finish"))
    samples = timing.interleave({"a": only}, rounds=2, before_each=lambda: steps.append("lead"))
    assert steps == ["prepare", "lead", "run", "finish"] * 3
    assert samples == {"a": [Sample(2, 0), Sample(3, 0)]}


def test_one_lucky_turn_does_not_win_a_calibration():
    def taking(*seconds):
        return Contender(iter([Sample(each, 0) for each in seconds]).__next__)

    candidates = {"lucky": taking(1, 9, 9), "steady": taking(2, 2, 2), "slow": taking(5)}
    assert timing.fastest(candidates, before_each=timing.nothing) == "steady"


def test_ratios_pair_turns_of_the_same_round():
    ours = [Sample(seconds, 0) for seconds in (2, 8, 3)]
    baseline = [Sample(seconds, 0) for seconds in (1, 2, 3)]
    assert f"{timing.speed_ratio(ours, baseline):.2f}" == "0.50 (0.25-1.00)"


def test_the_payload_neither_compresses_nor_repeats():
    memory = buffers.huge_buffer(SIZE)
    pages = set()
    for edition in range(2):
        buffers.fill(memory, edition)
        pages |= {page.tobytes() for page in memory.reshape(-1, buffers.PAGE)}
    assert len(pages) == 2 * SIZE // buffers.PAGE
    assert len(zlib.compress(memory[:MIB].tobytes())) > 0.99 * MIB


def test_scattered_reads_are_never_neighbours(workspace):
    offsets = sorted(workspace.task(Work.SCATTERED).offsets)
    assert min(after - before for before, after in itertools.pairwise(offsets)) > tasks.PIECE


@pytest.mark.parametrize("work", Work)
def test_the_limit_passes_the_check_and_a_wrong_bit_does_not(workspace, bare, work):
    task, memory = workspace.task(work), buffers.huge_buffer(SIZE)
    settings = limit.Settings(tasks.PIECE if task.offsets else 3 * MIB, 2)
    contender = workspace.contender(task, bare.plan(settings, memory, task), memory)
    timing.interleave({"limit": contender}, rounds=1)

    contender.prepare()
    contender.run()
    memory[task.size - 1] ^= 1
    with pytest.raises(WrongBytesError):
        contender.finish()


@pytest.mark.parametrize("work", [Work.READ, Work.OVERWRITE, Work.SCATTERED])
def test_doing_nothing_after_an_honest_turn_is_caught(workspace, work):
    task, memory = workspace.task(work), buffers.huge_buffer(SIZE)
    honest = limit.Limit().plan(limit.SCATTERED[0], memory, task)
    timing.interleave({"honest": workspace.contender(task, honest, memory)}, rounds=1)
    with pytest.raises(WrongBytesError):
        timing.interleave({"idle": workspace.contender(task, timing.nothing, memory)}, rounds=1)


def test_the_limit_reports_a_short_file(bare, tmp_path):
    path = tmp_path / "short"
    path.write_bytes(bytes(MIB))
    run = bare.plan(limit.Settings(MIB, 4), buffers.huge_buffer(SIZE), Task(Work.READ, path, SIZE))
    with pytest.raises(OSError, match="short") as caught:
        run()
    assert caught.value.errno in (errno.EIO, None)


def test_a_small_run_fills_every_row(tmp_path, capsys):
    drive, output = tmp_path / "drive", tmp_path / "results.json"
    drive.mkdir()
    peers = ["fio"] if fio.version() or os.environ.get("CI") == "true" else []
    options = ["--size", "8M", "--rounds", "2", "--peers", *peers]
    transfers.main(["--dir", str(drive), "--json", str(output), *options])

    lines = capsys.readouterr().out.splitlines()
    ours = [cells[3] for line in lines if len(cells := line.split("|")) == 7 and "(" in cells[3]]
    extra = [line for line in lines if "out and back" in line and "not run" not in line]
    assert len(ours) + len(extra) == len(transfers.ROW_NAMES)
    document = json.loads(output.read_text())
    assert set(document["results"]) == {work.value for work in Work}
    for result in document["results"].values():
        assert {"limit", "tensorferry buffer", *peers} <= set(result["samples"])
        assert all(len(samples) == 2 for samples in result["samples"].values())
    assert set(document["extra_memory_bytes"]) == {str(SIZE), str(10 * SIZE)}
    assert list(drive.iterdir()) == []


def test_rows_can_be_chosen(tmp_path, capsys):
    transfers.main(["--dir", str(tmp_path), "--size", "8M", "--rows", "scat*", "--peers"])
    output = capsys.readouterr().out
    assert "scattered 64 KiB reads" in output
    assert "overwrite" not in output
    assert "Extra memory" not in output


@pytest.mark.parametrize(
    "arguments",
    [
        ["--size", "5M"],
        ["--size", "much"],
        ["--rounds", "0"],
        ["--rows", "nothing"],
        ["--dir", "no/such/directory"],
        ["--engine", "colour=red"],
    ],
)
def test_a_bad_argument_is_named(arguments, capsys):
    with pytest.raises(SystemExit) as caught:
        transfers.main(arguments)
    assert caught.value.code == 2
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_scale_rest_and_sizes_print_their_rows(tmp_path, capsys):
    scale.main(["--dir", str(tmp_path), "--divisor=1000", "--rounds=1", "--only", "requests"])
    for make, usual, _ in scale.WORK.values():
        timing.interleave({0: make(tmp_path / "file", usual // 1000)}, rounds=1)
    rest.main(["--dir", str(tmp_path), "--rounds=1"])
    sizes.main(["--dir", str(tmp_path), "--largest-kib=4"])
    output = capsys.readouterr().out
    assert all(words in output for words in ("10, 100", "import tensorferry", "| 4 KiB"))
    assert list(tmp_path.iterdir()) == []


def test_tuning_compares_tunes_choice_with_a_sweep(tmp_path, capsys, monkeypatch):
    def sweep_a_corner(drive, grid, sweep=tuning.sweep):
        return sweep(drive, {knob: values[-1:] for knob, values in grid.items()})

    monkeypatch.setattr(tuning, "sweep", sweep_a_corner)
    tuning.main(["--dir", str(tmp_path), "--time=2", "--rounds=1"])
    assert "tune's choice / sweep's best" in capsys.readouterr().out


def test_activations_compares_two_processes(tmp_path, capsys):
    sizes = ["--widths=64", "--items=16384", "--layers=2", "--memory-limit=256K", "--rounds=1"]
    require("benchmarks.suites.activations").main(["--dir", str(tmp_path), *sizes])
    width, *_, written = capsys.readouterr().out.splitlines()[-1].strip("| ").split("|")
    assert int(width) == 64
    assert int(written) >= 1


def test_make_bench_leaves_no_benchmark_out():
    folder = Path(everything.__file__).with_name("suites")
    programs = {each.stem for each in folder.glob("[a-z]*")} - {"simulated_array"}
    assert "transfers" in programs
    named = {each.split()[1] for each in everything.BENCHMARKS.values() if " " in each}
    assert {f"benchmarks.suites.{name}" for name in programs} <= named


def test_the_chart_shows_the_ratios_of_the_samples(tmp_path):
    def result(seconds):
        return {"size": 10**9, "samples": {n: [vars(Sample(s, 0))] for n, s in seconds.items()}}

    names = {"limit": 0.25}
    for kind, peers in [("tensor", "DeepNVMe"), ("buffer", "DeepNVMe"), ("dcp", "DCP")]:
        names |= {f"tensorferry {kind}": 0.5, f"{peers} {kind}": 1.5}
    for kind in ("safetensors", "torch"):
        names |= {f"tensorferry {kind}": 0.5, f"{kind} {kind}": 1}
    results = dict.fromkeys(["read", "scattered", "new file", "load", "save"], result(names))
    for name in ("transfers", "checkpoints"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"results": results}))
    rows = chart.rows(tmp_path)
    assert rows[-2] == ("Save a torch zip, synced", "torch.save", 2, 1, 4, 2)
    chart.draw(rows, tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("3.0 \N{MULTIPLICATION SIGN} DeepNVMe") == 3
