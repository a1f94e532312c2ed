"""Fuzz the parsers. Inputs that reach new code, and any that fail, are kept under build/fuzz."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import seeds

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build/fuzz"
IN_C = ["header", "index", "sizes", "settings", "sweep_config"]
IN_PYTHON = ["safetensors", "zip_archive", "shard_index", "dcp_metadata", "contents"]
LIMITS = ["-rss_limit_mb=256", "-malloc_limit_mb=256", "-max_len=16384"]


def prepare(name):
    corpus, dictionary = BUILD / "corpus" / name, BUILD / f"{name}.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    inputs, words = getattr(seeds, name)()
    for number, data in enumerate(inputs):
        (corpus / f"seed-{number}").write_bytes(data)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
    return [f"-dict={dictionary}", f"-artifact_prefix={BUILD}/{name}-", corpus]


def fuzz(name, seconds, seed):
    if name in IN_C:
        command = [BUILD / f"tests/fuzz/fuzz_{name}", "-timeout=1", "-close_fd_mask=2"]
        if subprocess.run(["setarch", "-R", "true"]).returncode == 0:
            command[:0] = ["setarch", "-R"]  # See scripts/c-tests.
    else:  # These hold each input to a second of CPU time themselves.
        command = [sys.executable, HERE / "formats.py", name, "-timeout=20"]
    command += [*LIMITS, f"-seed={seed}", f"-max_total_time={seconds}", *prepare(name)]
    variables = os.environ | {"ASAN_OPTIONS": "quarantine_size_mb=16", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
    lines = (done.stderr + done.stdout).decode(errors="replace").splitlines()
    if done.returncode:
        print(*lines[-60:], sep="\n")
    else:
        print(f"{name}:", *(line for line in lines if "DONE" in line or line.startswith("Done")))
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="for each (default: 2)")
    parser.add_argument("--seed", type=int, default=1, help="0 for a new one (default: 1)")
    parser.add_argument("--only", nargs="+", choices=IN_C + IN_PYTHON, default=IN_C + IN_PYTHON)
    arguments = parser.parse_args()
    passed = [fuzz(name, arguments.seconds, arguments.seed) for name in arguments.only]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
