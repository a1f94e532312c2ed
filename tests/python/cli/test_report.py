"""What `tensorferry bench` prints when all goes well."""

import contextlib
import json
import os
import pty
import statistics
import termios

import pytest
from cli_support import SMALL, bench, run


def test_the_headline_command(tmp_path):
    (tmp_path / "mine").write_text("keep")
    modified_ns = tmp_path.stat().st_mtime_ns
    flags = ["--size", "256M", "--processes", "2", "--loops", "2", "--validate", "--json"]
    result = run("bench", tmp_path, *flags)
    assert (result.returncode, result.stderr) == (0, "")

    results = json.loads(result.stdout)["results"]
    assert [each["operation"] for each in results] == ["read", "write"]
    for each in results:
        assert len(each["loop_gb_per_s"]) == 2
        assert each["gb_per_s"] > 0
        assert each["gb_per_s"] == pytest.approx(statistics.median(each["loop_gb_per_s"]), 1e-4)
        latency = each["latency_seconds"]
        assert 0 < latency["min"] <= latency["median"] <= latency["max"]
        assert each["cpu_seconds_per_gib"] > 0
        assert sum(each["bytes_by_path"].values()) == 2 * 2 * (256 << 20)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "keep")]
    assert tmp_path.stat().st_mtime_ns == modified_ns


def test_the_table(tmp_path):
    result = run("bench", tmp_path, *SMALL)
    assert (result.returncode, result.stderr) == (0, "")
    rows = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines() if line}
    assert rows["directory"] == [str(tmp_path)]
    assert rows["operation"][0] == "GB/s"
    assert float(rows["read"][0]) >= 0
    assert float(rows["write"][0]) >= 0


@pytest.mark.parametrize("flags", ["", "--unaligned --new-files"])
@pytest.mark.parametrize("directories", [1, 3])
@pytest.mark.parametrize("size", [1, 4095, 12289, 3_000_001])
def test_any_size_is_moved_exactly(tmp_path, size, directories, flags):
    report = bench(*[tmp_path] * directories, f"--size={size}", "--validate", *flags.split())
    assert [sum(each["bytes_by_path"].values()) for each in report["results"]] == [size, size]


@pytest.mark.parametrize(
    ("flags", "path"),
    [("--direct", "zero_copy"), ("--direct --unaligned", "staged"), ("--no-direct", "cached")],
)
def test_each_path_can_be_measured_cold(tmp_path, flags, path):
    read, write = bench(tmp_path, "--size=4M", "--validate", *flags.split())["results"]
    assert (read["path"], write["path"]) == (path, path)
    assert read["bytes_by_path"][path] == write["bytes_by_path"][path] == 4 << 20
    assert read["cold"]


@pytest.mark.parametrize(
    ("name", "as_text"),
    [
        (b'a "b" \\ \n\t\x01\x1b\x7f', 'a "b" \\ \n\t\x01\x1b\x7f'),
        ("é漢🚢%s".encode(), "é漢🚢%s"),
        (b"\xff-\xc0\xaf-\xed\xa0\x80-\xf4\x90\x80\x80-\xe6\xbc", "�-��-���-����-��"),
    ],
)
def test_paths_stay_text(tmp_path, name, as_text):
    os.mkdir(os.path.join(os.fsencode(tmp_path), name))
    assert bench(name, cwd=tmp_path)["workload"]["directories"] == [as_text]
    table = run("bench", name, *SMALL, cwd=tmp_path).stdout.split("\n")
    assert all(line.isprintable() for line in table)
    assert table[1].startswith("workload")


@pytest.mark.parametrize("columns", [80, 20])
def test_progress_on_a_terminal_fits_and_is_erased(tmp_path, columns):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    result = run("bench", tmp_path, *SMALL, "--json", stderr=terminal)
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError):  # EIO is a terminal's end of file.
        while chunk := os.read(screen, 4096):
            drawn += chunk
    os.close(screen)

    assert json.loads(result.stdout)["results"]
    *frames, last, eraser, rest = drawn.decode().split("\r")
    assert last.startswith("[")
    assert ("%" in last) == (columns == 80)
    assert all(len(frame) < columns and "\n" not in frame for frame in [*frames, last])
    assert (eraser, rest) == (" " * len(last), "")
