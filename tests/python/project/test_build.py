"""Building beside optional libraries that are too old."""

import os
import shutil
import subprocess
from pathlib import Path

from support import missing

ROOT = Path(__file__).resolve().parents[3]
# Each is the machine's own header, less something that an early release lacked.
OLD_URING = "#include_next <liburing.h>\n#undef IORING_FEAT_EXT_ARG\n"
OLDER_URING = "#include_next <liburing.h>\n#define io_uring_ring_dontfork not_yet_written\n"
OLD_ISAL = "#include <stdint.h>\nuint32_t crc32_ieee(uint32_t, const unsigned char *, uint64_t);\n"


def run(*command):
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MAKEFLAGS": ""}
    )


def configure(folder, uring, isal):
    """Gives CMake's warnings."""
    if not shutil.which("cmake"):
        missing("CMake")
    include = folder / "old" / "include"
    (include / "isa-l").mkdir(parents=True)
    (include / "liburing.h").write_text(uring)
    (include / "isa-l" / "crc.h").write_text(isal)
    # Linking against either of these would fail.
    (folder / "old" / "lib").mkdir()
    for name in ("liburing.so", "libisal.so"):
        (folder / "old" / "lib" / name).write_text("not a library")
    options = [f"-DCMAKE_PREFIX_PATH={folder}/old", "-DCMAKE_BUILD_TYPE=None", "-DFERRY_EXTRAS=ON"]
    done = run("cmake", "-S", ROOT, "-B", folder / "build", *options)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stderr.split())


def test_old_libraries_are_passed_over(tmp_path):
    warnings = configure(tmp_path, OLD_URING, OLD_ISAL)
    assert "liburing.h, which is probably too old" in warnings
    assert "crc.h, which is probably too old" in warnings
    built = run("cmake", "--build", tmp_path / "build", "--target", "tensorferry_cli", "-j2")
    assert built.returncode == 0, built.stdout + built.stderr

    bench = tmp_path / "build/tensorferry", "bench", tmp_path, "--size=1M", "--loops=1"
    assert run(*bench, "--validate").returncode == 0
    assert "no liburing 2.0 or later" in run(*bench, "--backend=uring").stderr


def test_a_missing_function_is_noticed_before_linking(tmp_path):
    assert "liburing.h, which is probably too old" in configure(tmp_path, OLDER_URING, OLD_ISAL)
