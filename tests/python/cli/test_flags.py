"""The program's command line."""

import re
from pathlib import Path

import pytest
from cli_support import assert_refused, bench, run

REPOSITORY = Path(__file__).parents[3]


def test_version_is_the_headers():
    header = (REPOSITORY / "include/tensorferry.h").read_text()
    version = re.search(r'FERRY_VERSION "(.*)"', header)[1]
    assert run("--version").stdout == f"tensorferry {version}\n"


@pytest.mark.parametrize("word", ["--help", "-h", "help"])
def test_help_lists_the_commands(word):
    result = run(word)
    assert (result.returncode, result.stderr) == (0, "")
    assert "bench" in result.stdout


def test_no_arguments_is_a_usage_error():
    result = run()
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Usage:")


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_help_and_manual_cover_every_engine_knob(command):
    header = (REPOSITORY / "include/tensorferry.h").read_text()
    options = re.search(r"struct ferry_engine_options \{(.*?)\}", header, re.S)[1]
    knobs = set(re.findall(r"^    \w.*?(\w+);", options, re.M)) - {"struct_size", "reserved"}
    result = run(command, "--help")
    assert result.returncode == 0
    flags = set(re.findall(r"^  --([\w-]+)", result.stdout, re.M))
    assert {knob.replace("_", "-") for knob in knobs} < flags
    pages = [REPOSITORY / f"docs/reference/{name}.md" for name in ("cli", "tune")]
    manual = "".join(page.read_text() for page in pages).replace("_", "-")
    assert [flag for flag in flags if f"`--{flag}" not in manual] == []


@pytest.mark.parametrize("size", ["262144", "256K", "256KiB", "256kb", "0.25M"])
def test_size_spellings(tmp_path, size):
    assert bench(tmp_path, "--size", size)["workload"]["size"] == 256 * 1024


def test_flags_go_anywhere_in_either_form(tmp_path):
    workload = bench("--loops=2", tmp_path, "--processes", "3", "--validate", tmp_path)["workload"]
    assert (workload["loops"], workload["processes"], workload["validate"]) == (2, 3, True)
    assert workload["directories"] == [str(tmp_path)] * 2


def test_two_dashes_end_the_flags(tmp_path):
    (tmp_path / "--help").mkdir()
    assert bench("--", "--help", cwd=tmp_path)["workload"]["directories"] == ["--help"]


def test_a_switch_leaves_a_numbered_directory_alone(tmp_path):
    (tmp_path / "0").mkdir()
    workload = bench("--validate", "0", cwd=tmp_path)["workload"]
    assert (workload["validate"], workload["directories"]) == (True, ["0"])


@pytest.mark.parametrize(
    ("flags", "knob", "expected"),
    [
        ("--backend threads", "backend", "threads"),
        ("--block-size 16K", "block_size", 16384),
        ("--block_size=16K", "block_size", 16384),
        ("--queue-depth 3", "queue_depth", 3),
        ("--threads 3", "threads", 3),
        ("--staging_bytes 4M", "staging_bytes", 4 << 20),
        ("--direct", "direct", True),
        ("--no-direct", "direct", False),
        ("--direct=off", "direct", False),
        ("--direct off", "direct", False),
        ("--direct --direct=auto", "direct", None),
        ("", "single_submit", False),
        ("--single-submit", "single_submit", True),
        ("", "overlap_events", True),
        ("--no-overlap-events", "overlap_events", False),
        ("--no_overlap_events", "overlap_events", False),
    ],
)
def test_engine_knobs_reach_the_engine(tmp_path, flags, knob, expected):
    assert bench(tmp_path, "--validate", *flags.split())["engine"][knob] == expected


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--size", size) for size in ["", "0", "-1", "lots", "1.5", "1Q", "99999999999T"]),
        *(("--loops", loops) for loops in ["", "0", "-1", "2x", "1.5", " 1", str(2**64 + 1)]),
        ("--processes", "0"),
        ("--processes", "1025"),
        ("--validate", "maybe"),
        ("--backend", "floppy"),
        ("--block-size", "1000"),
        ("--queue_depth", "0"),
        ("--threads", "100000"),
        ("--staging-bytes", "1T"),
        ("--direct", "maybe"),
    ],
)
def test_a_bad_value_is_named(tmp_path, flag, value):
    assert_refused(run("bench", tmp_path, f"{flag}={value}"), 2, flag, f"'{value}'")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("bnech", "unknown command bnech; did you mean bench?"),
        ("frobnicate", "unknown command frobnicate; see"),
        ("--verison", "did you mean --version?"),
        ("bench", "needs a directory"),
        ("bench . --szie 1M", "unknown flag --szie; did you mean --size?"),
        ("bench . --proc=2", "unknown flag --proc; did you mean --processes?"),
        ("bench . -json", "unknown flag -json; did you mean --json?"),
        ("bench . --no-driect", "did you mean --no-direct?"),
        ("bench . --no-size", "unknown flag --no-size; see"),
        ("bench . --" + "x" * 100, "; see 'tensorferry bench --help'"),
        ("bench . --size", "--size needs a value"),
        ("bench . --size --json", "--size needs a value"),
        ("bench . --no-direct=on", "--no-direct takes no value"),
        ("bench . --threads 8 --staging-bytes 4K", "staging"),
    ],
)
def test_a_bad_command_line_is_explained(tmp_path, arguments, phrase):
    assert_refused(run(*arguments.split(), cwd=tmp_path), 2, phrase)
