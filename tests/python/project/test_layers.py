"""The checks of `make lint` on dependencies can fail."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SOUND = {
    "src/base/list.h": "",
    "src/os/wait.c": '#include "base/list.h"\nint low(void) { return 0; }',
    "src/engine/core/request.h": "",
    "src/engine/api/group.h": "",
    "src/engine/api/group.c": '#include "engine/core/request.h"\nint high(void) { return 0; }',
    "src/store/store.c": '#include "engine/api/group.h"\nint high(void), (*use)(void) = high;',
    "cli/bench/report.h": "",
}


def check_c(folder, changes):
    commands = []
    for name, text in (SOUND | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    for index, source in enumerate(folder.rglob("*.c")):
        command = ["cc", "-Isrc", "-Icli", "-o", f"{index}.o", "-c", str(source)]
        subprocess.run(command, cwd=folder, check=True)
        commands.append(
            {"directory": str(folder), "command": " ".join(command), "file": str(source)}
        )
    (folder / "compile_commands.json").write_text(json.dumps(commands))
    command = [sys.executable, ROOT / "scripts/check-layers", "."]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_sound_c_passes(tmp_path):
    result = check_c(tmp_path, {})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"src/os/up.h": '#include "engine/api/group.h"'}, "src/os may not depend on src/engine"),
        ({"src/os/up.c": "int high(void), (*up)(void) = high;"}, "up.c needs high from src/engine"),
        ({"cli/tune/run.h": '#include "bench/report.h"'}, "cli/tune may not depend on cli/bench"),
        ({"src/engine/api/group.h": '#include "engine/core/request.h"'}, "store.c sees the engine"),
        ({"src/new/part.h": ""}, "src/new/part is in no layer"),
        (
            {
                "src/os/a.h": "",
                "src/os/a.c": "int b(void), (*a)(void) = b;",
                "src/os/b.c": '#include "os/a.h"\nint b(void) { return 0; }',
            },
            "a cycle: ",
        ),
    ],
)
def test_a_fault_in_c_is_named(tmp_path, changes, words):
    result = check_c(tmp_path, changes)
    assert result.returncode == 1
    assert words in result.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"_io/up.py": "from .. import optim"}, "down the layers BROKEN"),
        ({"_io/a.py": "from . import b", "_io/b.py": "from . import a"}, "a cycle BROKEN"),
    ],
)
def test_a_fault_in_python_is_named(tmp_path, changes, words):
    package = shutil.copytree(ROOT / "python/tensorferry", tmp_path / "tensorferry")
    for name, text in changes.items():
        (package / name).write_text(text)
    result = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), ROOT / ".importlinter"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert words in result.stdout
