"""`tensorferry tune`. Its judgement is tested on a simulated drive, which has its own clock."""

import json
import os
import struct
from html.parser import HTMLParser

import fake_gpu
import pytest
from cli_support import assert_refused, bench, preloading, run, with_tmpfs
from support import KIB, MIB

QUICK = ("--time=0.3", "--size=256K")
# With threads fixed, the grid and so the whole search are the same on any machine.
SIMULATED = ("--backend=threads", "--threads=2", "--direct", "--size=16M", "--time=4")


def tune(*arguments, **options):
    result = run("tune", "--json", *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def drive(tmp_path, best_block, **variables):
    return preloading("simulated_machine", tmp_path, BEST_BLOCK=str(best_block), **variables)


def test_a_faster_setting_is_found_saved_and_used(tmp_path):
    variables = drive(tmp_path, MIB, XDG_CONFIG_HOME=str(tmp_path / "new/config"))
    report = tune(tmp_path, *SIMULATED, "--save", env=variables)
    engine = report["engine"]
    assert (report["kept_defaults"], engine["block_size"]) == (False, MIB)
    assert 1.3 < report["final"]["ratio"] < 1.6
    assert report["survivors"]["block_size"] == [MIB]
    shared = ("block_size", "queue_depth", "single_submit", "overlap_events")
    aio = {name: engine[name] for name in shared} | {"intra_op_parallelism": engine["threads"]}
    assert report["aio"] == aio
    final = [each["engine"] == engine for each in report["trials"] if each["stage"] == "final"]
    assert final[:8] == [False, True, True, False] * 2

    del variables["BEST_BLOCK"]
    checks = json.loads(run("doctor", tmp_path, "--json", env=variables).stdout)["checks"]
    assert checks["settings"].items() >= engine.items()


@pytest.mark.parametrize("best_block", [0, 4 * MIB])
def test_noise_does_not_unseat_the_defaults(tmp_path, best_block):
    report = tune(tmp_path, *SIMULATED, env=drive(tmp_path, best_block))
    assert report["final"]["rounds"] >= 10
    assert (report["kept_defaults"], report["engine"]) == (True, report["defaults"]["engine"])
    assert 3.8 < report["seconds"] < 4.06  # A stall can't be foreseen.


@pytest.mark.parametrize("flags", ["--size=4M", "--size=4M --processes=2 --loops=2", ""])
def test_written_bytes_are_bounded(tmp_path, flags):
    tally = tmp_path / "tally"
    tally.write_bytes(bytes(4096))
    limits = ["--backend=threads", "--direct", "--max-written=300M", *flags.split()]
    report = tune(tmp_path, *limits, env=drive(tmp_path, 0, TALLY=str(tally)))
    [written] = struct.unpack_from("Q", tally.read_bytes())
    assert 280 * MIB < written == report["written_bytes"] <= 300 * MIB


def test_too_little_time_keeps_the_defaults(tmp_path):
    report = tune(tmp_path, *SIMULATED, "--time=0.1", env=drive(tmp_path, MIB))
    assert (report["kept_defaults"], report["final"]) == (True, None)
    assert "too few trials" in report["verdict"]


def test_too_little_time_keeps_what_was_saved(tmp_path):
    saved = tmp_path / "saved"
    variables = drive(tmp_path, MIB, TENSORFERRY_SETTINGS=str(saved))
    tune(tmp_path, *SIMULATED, "--save", env=variables)
    tune(tmp_path, *SIMULATED, "--save", "--time=0.1", "--queue-depth=5", env=variables)
    assert {"block_size = 1M", "queue_depth = 5"} < set(saved.read_text().splitlines())


def test_a_gain_that_does_not_win_is_explained(tmp_path):
    gains = []
    for seconds in range(2, 10):
        report = tune(tmp_path, *SIMULATED, f"--time={seconds}", env=drive(tmp_path, 0))
        gains.append(report["kept_defaults"] and report["final"]["ratio"] > 1)
        assert ("That gain is" in report["verdict"]) == gains[-1]
    assert any(gains)


def test_settings_that_cannot_start_are_not_called_absent(path):
    path.write_text('{"threads": [64]}')
    flags = "--time=3", "--size=256K", "--staging-bytes=16K"  # A stall must not use up the time.
    report = tune(path.parent, *flags, "--sweep-config", path)
    assert "no engine starts" in report["verdict"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_paths_stay_text_and_the_report_stands_alone(tmp_path):
    name = "<script>\"é&amp;'\\"
    directory = tmp_path / os.fsdecode(name.encode() + b"\n\xff")
    directory.mkdir()
    for _ in range(2):  # The second run replaces the first's page.
        report = tune(directory.name, *QUICK, "--validate", "--report=page.html", cwd=tmp_path)
    assert report["workload"]["directories"] == [f"{name}\n\ufffd"]
    page = Page(tmp_path / "page.html")
    assert f"{name}\\x0a\\xff" in page.text
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.tags.count("circle") >= len(report["trials"]) > 0
    assert not list(directory.iterdir())


@pytest.mark.parametrize("flags", [["--report=mine"], ["--report=link"], ["--save"]])
def test_other_files_are_never_changed(tmp_path, flags):
    (tmp_path / "mine").write_text("threads = 1")
    (tmp_path / "link").symlink_to("mine")
    variables = os.environ | {"TENSORFERRY_SETTINGS": "mine"}
    assert_refused(run("tune", ".", *flags, cwd=tmp_path, env=variables), 1, "did not make it")
    assert (tmp_path / "link").read_text() == "threads = 1"


@pytest.mark.parametrize("name", ["page.html", "tensorferry-tune.json", "saved"])
def test_a_file_that_quotes_one_of_ours_is_not_ours(tmp_path, name):
    flags = [".", *QUICK, "--report=page.html", "--log-dir=.", "--save"]
    options = {"cwd": tmp_path, "env": os.environ | {"TENSORFERRY_SETTINGS": "saved"}}
    tune(*flags, **options)
    path = tmp_path / name
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    tune(*flags, **options)
    notes = f"# My notes\n{path.read_text()}"
    path.write_text(notes)
    assert_refused(run("tune", *flags, **options), 1, name, "did not make it")
    assert path.read_text() == notes


def test_saving_again_keeps_the_other_settings(tmp_path):
    saved = tmp_path / "saved"
    variables = os.environ | {"TENSORFERRY_SETTINGS": str(saved)}
    tune(tmp_path, *QUICK, "--save", env=variables)
    saved.write_text(saved.read_text() + "direct = off\n", encoding="utf-16", newline="\r\n")
    tune(tmp_path, *QUICK, "--save", "--queue-depth=5", env=variables)
    assert {"direct = off", "queue_depth = 5"} < set(saved.read_text().splitlines())


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("", 2, "needs a directory"),
        ("absent", 1, "No such file"),
        *((f". --time={time}", 2, "seconds") for time in ["0", "nan", "-1", "1e9", "1h", ""]),
        (". --size=1G --max-written=2G", 2, "--max-written"),
        (". --no_read --no_write", 2, "nothing to measure"),
        (". --report absent/page.html", 1, "No such file"),
        (". --report /dev/null", 1, "did not make it"),
        (". --report .", 1, "is a directory"),
        (". --save", 1, "nowhere to save"),
        (". --sweep_config absent", 2, "No such file"),
        (". --engine torch_io", 2, "aio_handle"),
        ("--folder_to_device_mapping .", 2, "colon"),
    ],
)
def test_bad_input_is_named(tmp_path, arguments, status, phrase):
    variables = os.environ | {"TENSORFERRY_SETTINGS": "none"}
    assert_refused(run("tune", *arguments.split(), cwd=tmp_path, env=variables), status, phrase)


@pytest.mark.parametrize(("mount", "phrase"), [("ro", "Read-only"), ("size=512K", "enough space")])
def test_a_read_only_or_nearly_full_directory(tmp_path, mount, phrase):
    assert_refused(run("tune", tmp_path, under=with_tmpfs(tmp_path, mount)), 1, phrase)


def test_a_ds_nvme_tune_command_line(tmp_path):
    sweep = {"block_size": ["128K", "1M"], "io_parallel": [1, 3], "sequential_requests": [True]}
    (tmp_path / "sweep.json").write_text(json.dumps(sweep, indent=1), encoding="utf-8-sig")
    flags = "--nvme_dir . . --io_size 128K --sweep_config sweep.json --log_dir a/logs --no_write"
    flags += " --loops 2 --flush_page_cache --verbose --time 0.3"
    result = run("tune", *flags.split(), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads((tmp_path / "a/logs/tensorferry-tune.json").read_text())
    grid = report["grid"]
    assert (grid["block_size"], grid["threads"]) == ([128 * KIB, MIB], [1, 3])
    assert grid["overlap_events"] == [False]
    assert (report["write_gb_per_s"], report["written_bytes"]) == (None, 256 * KIB)
    assert report["verdict"] in result.stdout


@pytest.mark.parametrize("encoding", ["ascii", "utf-16", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("padding", ["", "\0\0"], ids=["bare", "padded"])
def test_a_sweep_config_reads_the_same_in_every_encoding(path, encoding, padding):
    path.write_bytes(f'{{\r\n\t"queue_depth": [3, 5]}}{padding}'.encode(encoding))
    assert tune(path.parent, *QUICK, "--sweep-config", path)["grid"]["queue_depth"] == [3, 5]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [('{\n"threads": [0]}', "line 2: threads"), ('{"speed": [1]}', "speed"), ("{", "a name")],
)
def test_a_bad_sweep_config(path, text, phrase):
    path.write_text(text)
    assert_refused(run("tune", path.parent, "--sweep_config", path), 2, phrase)


def test_a_ds_io_command_line(tmp_path):
    flags = (
        "--folder . --io_size 128K --multi_process 2 --io_parallel 3 --block_size 64K --read "
        "--queue_depth 4 --single_submit --sequential_requests --validate --engine aio_handle "
        "--warmup_loops 2 --include_warmup_time --different_file_each_iteration "
        "--fast_io_size 64M --slow_bounce_buffer --torch_legacy_save --use_accelerator_pin_memory"
    )
    report = bench(*flags.split(), cwd=tmp_path)
    workload = {"size": 128 * KIB, "processes": 2, "loops": 3, "new_files": True}
    assert report["workload"].items() >= workload.items()
    engine = {"threads": 3, "queue_depth": 4, "single_submit": True, "overlap_events": False}
    assert report["engine"].items() >= engine.items()


def test_folders_map_to_gpus(tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | fake_gpu.variables()}
    flags = ["--gpu", "--use_gds", "--io_size=64K", "--folder_to_device_mapping", ".:1"]
    workload = tune(*flags, ".:0", "--time=0.3", "--validate", **options)["workload"]
    assert (workload["directories"], workload["size"]) == ([".", "."], 128 * KIB)
    assert_refused(run("bench", *flags, ".:2", **options), 1, "GPU 2, and CUDA has 2")
