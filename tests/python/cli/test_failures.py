"""How `tensorferry bench` ends when it is stopped, or can't run."""

import contextlib
import os
import re
import resource
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cli_support import SMALL, assert_refused, bench, command, run, with_tmpfs

PATIENCE_SECONDS = 60


def children(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                found.append(int(status.parent.name))
    return found


def written_directories(pid):
    found = set()
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if link.is_file() and link.stat().st_size > 0:
                found.add(link.readlink().parent)
    return found


class EndlessBench:
    """A run in its own process group, caught once each worker has written in each directory."""

    def __init__(self, stack, directories, processes):
        flags = ["--size=1M", "--loops=100000", f"--processes={processes}", "--json"]
        self.parent = subprocess.Popen(
            command("bench", *directories, *flags),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(self.parent)
        stack.callback(self.parent.kill)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_under_way(directories, processes):
            assert self.parent.poll() is None, self.parent.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self.lifelines = [os.pidfd_open(worker) for worker in self.workers]
        for lifeline in self.lifelines:
            stack.callback(os.close, lifeline)

    def is_under_way(self, directories, processes):
        self.workers = children(self.parent.pid)
        return len(self.workers) == processes and all(
            written_directories(worker) >= set(directories) for worker in self.workers
        )

    def outcome(self):
        output = self.parent.communicate(timeout=PATIENCE_SECONDS)
        for lifeline in self.lifelines:
            assert select.select([lifeline], [], [], PATIENCE_SECONDS)[0], "a worker lives on"
        return subprocess.CompletedProcess(self.parent.args, self.parent.returncode, *output)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as cleanups:
        yield cleanups


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_signal_ends_everything_and_leaves_nothing(tmp_path, stack, send, number):
    running = EndlessBench(stack, [tmp_path], processes=2)
    assert os.listdir(tmp_path) == []
    send(running.parent.pid, number)
    result = running.outcome()
    assert (result.returncode, result.stdout, result.stderr) == (-number, "", "")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_dead_worker_fails_the_run(tmp_path, stack, number):
    running = EndlessBench(stack, [tmp_path], processes=3)
    os.kill(running.workers[1], number)
    assert_refused(running.outcome(), 1, f"{running.workers[1]} died of signal {number.value}")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("processes", [1, 2])
def test_every_process_uses_every_directory(tmp_path, stack, processes):
    directories = [tmp_path / name for name in "abc"]
    for directory in directories:
        directory.mkdir()
    assert EndlessBench(stack, directories, processes).parent.poll() is None


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("missing", "'missing': No such file or directory"),
        ("file", "'file': Not a directory"),
        ("", "'': No such file or directory"),
        (b"two\nlines\xff", r"'two\x0alines\xff'"),
    ],
)
def test_a_bad_directory_is_named(tmp_path, name, phrase):
    (tmp_path / "file").write_text("keep")
    assert_refused(run("bench", ".", name, *SMALL, "--json", cwd=tmp_path), 1, phrase)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "keep")]


def test_a_read_only_directory(tmp_path):
    result = run("bench", tmp_path, *SMALL, under=with_tmpfs(tmp_path, "ro"))
    assert_refused(result, 1, str(tmp_path), "Read-only file system")


def test_space_is_counted_over_processes_and_directories(tmp_path):
    small = with_tmpfs(tmp_path, "size=3M")
    result = run("bench", tmp_path, tmp_path, "--size=2M", "--processes=2", under=small)
    assert_refused(result, 1, "not enough space", f"need {4 << 20} bytes", "3 MiB is free")


def test_files_in_memory_are_not_called_cold(tmp_path):
    in_memory = with_tmpfs(tmp_path, "size=3M")
    assert not bench(tmp_path, under=in_memory)["results"][0]["cold"]
    assert "do not measure a drive" in run("bench", tmp_path, *SMALL, under=in_memory).stdout


def test_too_little_memory(tmp_path):
    result = run("bench", tmp_path, "--size=100T", under=with_tmpfs(tmp_path, "size=200T"))
    assert_refused(result, 1, "not enough memory")
    data_and_files = 200 << 40
    assert data_and_files < int(re.search(r"need (\d+) bytes", result.stderr)[1]) < 201 << 40


def test_a_limit_on_file_size(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert_refused(run("bench", tmp_path, *SMALL, preexec_fn=limit), 1, "File too large")


def test_an_ignored_sigchld_is_harmless(tmp_path):
    report = bench(tmp_path, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert len(report["results"]) == 2


@pytest.mark.parametrize("arguments", [["--version"], ["bench", ".", *SMALL, "--json"]])
def test_output_that_is_lost_is_a_failure(tmp_path, arguments):
    with open("/dev/full", "w") as full:
        result = run(*arguments, stdout=full, cwd=tmp_path)
    assert_refused(result, 1, "standard output", "No space left")

    reader, writer = os.pipe()
    os.close(reader)
    result = run(*arguments, stdout=writer, cwd=tmp_path)
    os.close(writer)
    assert_refused(result, 1, "standard output", "Broken pipe")
