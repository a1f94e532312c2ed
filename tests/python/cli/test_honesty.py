"""`tensorferry bench` under a shim that damages, drops, slows or records its I/O."""

import os
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
from cli_support import SMALL, assert_refused, bench, run
from support import missing

SLOW_SECONDS = 1000
# Only the threads backend moves data through calls that a shim can replace.
VISIBLE_IO = ("--backend=threads", "--no-direct", "--block-size=1M")


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    compiler = shutil.which(os.environ.get("CC", "cc")) or missing("a C compiler")
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    source = Path(__file__).parents[1] / "support/cli_shim.c"
    subprocess.run(
        [compiler, "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True
    )
    return lambda behaviour: {
        **os.environ,
        "LD_PRELOAD": str(library),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "SHIM": behaviour,
    }


@pytest.mark.parametrize(
    ("behaviour", "phrase"),
    [
        ("damage_read", "byte 5000 is wrong after a read"),
        ("damage_write", "byte 5000 is wrong after a write"),
        ("drop_read", "byte 0 is wrong after a read"),
        ("drop_second_write", "is wrong after a write"),
    ],
)
def test_validate_catches_wrong_bytes(tmp_path, shim, behaviour, phrase):
    arguments = ("bench", tmp_path, *SMALL, *VISIBLE_IO, "--size=5001", "--processes=2")
    assert run(*arguments, env=shim(behaviour)).returncode == 0
    result = run(*arguments, "--validate", env=shim(behaviour))
    assert_refused(result, 1, "validation failed", str(tmp_path), phrase)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("behaviour", ["fail_write", "fail_sync"])
def test_an_error_in_every_process_is_one_line(tmp_path, shim, behaviour):
    result = run("bench", tmp_path, *SMALL, *VISIBLE_IO, "--processes=4", env=shim(behaviour))
    assert_refused(result, 1, f"in '{tmp_path}'", "Input/output error")


def test_speed_is_all_bytes_over_the_time_with_fsync(tmp_path, shim):
    read, write = bench(tmp_path, *VISIBLE_IO, "--processes=3", env=shim("slow_sync"))["results"]
    assert read["latency_seconds"]["max"] < SLOW_SECONDS <= write["latency_seconds"]["min"]
    expected = 3 * 65536 / 1e9 / write["latency_seconds"]["max"]
    assert write["gb_per_s"] == pytest.approx(expected, rel=0.02)


def test_validation_is_not_timed(tmp_path, shim):
    report = bench(tmp_path, *VISIBLE_IO, "--validate", env=shim("slow_validation"))
    assert all(each["latency_seconds"]["max"] < SLOW_SECONDS for each in report["results"])


def test_data_neither_compresses_nor_repeats(tmp_path, shim):
    flags = (*VISIBLE_IO, "--processes=2", "--loops=2")
    bench(".", ".", *flags, cwd=tmp_path, env=shim("record_writes"))
    written = (tmp_path / "record").read_bytes()
    loops_with_warm_up = 3
    assert len(written) == 2 * loops_with_warm_up * 65536
    assert len(zlib.compress(written)) >= len(written)
    assert len(set(memoryview(written).cast("Q"))) == len(written) // 8


def test_a_file_system_without_unnamed_files(tmp_path, shim):
    os.utime(tmp_path, (0, 0))
    bench(tmp_path, "--processes=2", "--validate", env=shim("lack_tmpfile"))
    assert tmp_path.stat().st_mtime > 0, "the fallback's short-lived names change the directory"
    assert os.listdir(tmp_path) == []
