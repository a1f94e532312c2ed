import importlib.metadata
import inspect

from support import run_python

import tensorferry as ferry


def test_public_names():
    names = {name for name, value in vars(ferry).items() if not inspect.ismodule(value)}
    public = {name for name in names if not name.startswith("_")}
    assert public == {
        *("Engine", "File", "Request", "Store", "Writer", "ChecksumError", "FormatError"),
        *("empty", "install", "read", "registered", "uninstall", "verify", "write"),
    }
    assert ferry.__version__ == importlib.metadata.version("tensorferry")
    assert ferry._native.__file__.endswith(".abi3.so")


def test_import_is_quiet_and_starts_nothing(path):
    code = """
        import os, sys
        before = set(sys.modules), os.listdir("/proc/self/fd"), os.listdir("/proc/self/task")
        import tensorferry
        assert before[1:] == (os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"))
        tensorferry.write(sys.argv[1], b"round trip")
        assert tensorferry.read(sys.argv[1], bytearray(10)) == b"round trip"
        imported = {name.partition(".")[0] for name in set(sys.modules) - before[0]}
        allowed = {"tensorferry", "atexit", "__future__", "contextvars", "_contextvars", "io"}
        assert imported <= allowed, imported
        """
    child = run_python(code, path, PYTHONWARNINGS="error")
    assert (child.returncode, child.stdout, child.stderr) == (0, "", "")


def test_works_where_torch_and_numpy_cannot_be_imported(path):
    code = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import tensorferry

        class OnlyDLPack:
            __dlpack__ = tensorferry.empty(5).__dlpack__

        tensorferry.write(sys.argv[1], OnlyDLPack())
        """
    child = run_python(code, path)
    assert (child.returncode, child.stderr, path.stat().st_size) == (0, "", 5)
