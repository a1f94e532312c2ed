"""The saved settings, as the default engine reads them."""

import json
import os
from pathlib import Path

import pytest
from cli_support import run
from support import MIB, run_python

# As the first release wrote it. Every later one must read it the same.
SAVED = Path(__file__).parents[1] / "data" / "settings-1.conf"
TEXT = SAVED.read_text()
EXPECTED = {
    "backend": "threads",
    "block_size": MIB,
    "queue_depth": 8,
    "threads": 3,
    "single_submit": True,
    "overlap_events": True,
    "staging_bytes": 32 * MIB,
}


def settings(**variables):
    """doctor's finding. A directory that does not exist spares the round trip."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = run("doctor", "/dev/null", "--json", env=environment)
    return json.loads(result.stdout)["checks"]["settings"]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{TEXT}# \U0001f600 \u0a0d".encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r").encode() + b"\x1a",
        TEXT.replace("\n", " \t\n\n  ").replace(" = ", "\xa0=\t").encode(),
        f"# r\xe9glages\n{TEXT}".replace(" = ", "\xa0= ").encode("cp1252"),
        TEXT.upper().replace("_", "-").replace("1M", '"1 MiB"').strip().encode(),
    ],
    ids=range(9),
)
def test_the_file_reads_the_same_after_any_editor(path, content):
    path.write_bytes(content)
    assert settings(TENSORFERRY_SETTINGS=path).items() >= EXPECTED.items()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("version = 2", "line 1: this release reads version 1, not '2'"),
        ("\r\n\r\nthreads = lots", "line 3: threads must be a whole number"),
        ("speed = 11", "line 1: there is no option called 'speed'"),
        ("#\nthreads 2", "line 2: expected 'name = value'"),
        ("threads = 1\nThreads = 2", "line 2: threads is already set on line 1"),
        ("threads = 2\0 0", "not '2? 0'"),
        ("threads =", "not ''"),
        pytest.param("#" * 70000, "larger than 64 KiB", id="large"),
    ],
)
def test_a_bad_line_is_named(path, content, phrase):
    path.write_bytes(content.encode())
    result = run("doctor", path.parent, env=os.environ | {"TENSORFERRY_SETTINGS": str(path)})
    [line] = result.stderr.splitlines()
    assert (result.returncode, str(path) in line, phrase in line) == (1, True, True), line


def test_where_the_file_is_looked_for(tmp_path):
    config = tmp_path / ".config"
    (config / "tensorferry").mkdir(parents=True)
    (config / "tensorferry/settings.conf").write_text(TEXT)
    assert settings(XDG_CONFIG_HOME=config)["threads"] == 3
    assert settings(XDG_CONFIG_HOME="", HOME=tmp_path)["threads"] == 3
    assert settings(XDG_CONFIG_HOME=config, TENSORFERRY_SETTINGS="none")["queue_depth"] != 8
    assert settings(XDG_CONFIG_HOME=tmp_path)["status"] == "ok"
    assert "No such file" in settings(TENSORFERRY_SETTINGS=tmp_path / "absent")["summary"]
    os.mkfifo(tmp_path / "fifo")
    assert settings(TENSORFERRY_SETTINGS=tmp_path / "fifo")["status"] == "failed"


def test_the_environment_overrides_the_file():
    found = settings(
        TENSORFERRY_SETTINGS=SAVED, TENSORFERRY_THREADS=1, TENSORFERRY_SINGLE_SUBMIT="auto"
    )
    assert found.items() >= (EXPECTED | {"threads": 1, "single_submit": False}).items()
    assert "TENSORFERRY_THREADS must be" in settings(TENSORFERRY_THREADS="1\n2")["summary"]


@pytest.mark.parametrize(
    ("variable", "value", "phrase"),
    [
        ("TENSORFERRY_BLOCKSIZE", "1M", "did you mean TENSORFERRY_BLOCK_SIZE?"),
        ("TENSORFERRY_threads", "1", "did you mean TENSORFERRY_THREADS?"),
        ("TENSORFERRY_DIRECT", "off", "direct off"),
    ],
)
def test_doctor_warns_of_a_variable(variable, value, phrase):
    found = settings(**{variable: value})
    assert (found["status"], phrase in found["summary"]) == ("warning", True)


def test_only_variables_that_count_are_named():
    found = settings(TENSORFERRY_PYTHON="python", TENSORFERRY_THREADS="", TENSORFERRY_GDS="off")
    assert found["status"] == "ok"
    named = [name in found["summary"] for name in ("_PYTHON", "_THREADS", "_GDS=off")]
    assert named == [False, False, True]


def test_python_reads_it_for_the_default_engine_alone(path):
    code = """
        import tensorferry as ferry
        from tensorferry._native import default_engine
        print(ferry.Engine().queue_depth != 8, default_engine().queue_depth)
        """
    assert run_python(code, TENSORFERRY_SETTINGS=str(SAVED)).stdout == "True 8\n"
    path.write_text("threads = 0")
    error = run_python(code, TENSORFERRY_SETTINGS=str(path)).stderr.splitlines()[-1]
    assert error.startswith("ValueError")
    assert str(path) in error
    assert "line 1" in error
