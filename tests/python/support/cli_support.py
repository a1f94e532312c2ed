"""Running the `tensorferry` program. FERRY_TEST_PROGRAM picks another build of it."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import missing

PROGRAM = os.path.abspath(
    os.environ.get("FERRY_TEST_PROGRAM") or Path(sys.executable).with_name("tensorferry")
)
SMALL = ("--size", "64K", "--loops", "1")


def command(*arguments):
    return [PROGRAM, *arguments]


def run(*arguments, under=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*under, *command(*arguments)], encoding="utf-8", timeout=100, **options)


def bench(*arguments, **options):
    """The report of a small run that must succeed. Later flags override the small ones."""
    result = run("bench", "--json", *SMALL, *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def assert_refused(result, status, *phrases):
    assert result.returncode == status, result.stderr
    assert not result.stdout
    [line] = result.stderr.splitlines()
    assert line.startswith("tensorferry: ")
    for phrase in phrases:
        assert phrase in line


def with_tmpfs(directory, options):
    """A command prefix. The mount is in a namespace of its own, and goes when that does."""
    mount = f'mount -t tmpfs -o {options} none "$0" && exec "$@"'
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user, "--mount", "sh", "-c", mount, directory]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode != 0:
        missing("mount namespaces")
    return prefix


@functools.cache
def _built_shim(name, directory):
    compiler = shutil.which(os.environ.get("CC", "cc")) or missing("a C compiler")
    library = directory / f"{name}.so"
    source = Path(__file__).with_name(f"{name}.c")
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE"]
    subprocess.run([compiler, *flags, "-o", library, source], check=True)
    return library


def preloading(name, tmp_path, **variables):
    """The environment in which the program runs under the shim NAME.c."""
    library = _built_shim(name, tmp_path.parent)
    sanitizer = f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
    return os.environ | {"LD_PRELOAD": str(library), "ASAN_OPTIONS": sanitizer} | variables
