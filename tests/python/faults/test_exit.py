"""Writing and saving while the interpreter exits."""

import errno
import os

import pytest
from support import device_variables, require, run_python

import tensorferry as ferry

# Each arranges for work() to be called, before the package is imported.
MOMENTS = {
    "exit handler": "atexit.register(lambda: work('exit handler'))",
    "finalize": "weakref.finalize(os, lambda: work('finalize'))",
    "thread": (
        "threading.Thread(target=lambda: (threading.main_thread().join(), work('thread'))).start()"
    ),
    "__del__": "last = type('Last', (), {'__del__': lambda _: work('__del__')})()",
}
PRELUDE = "\n".join(["import atexit, os, sys, threading, weakref", *MOMENTS.values(), ""])


def run(code, tmp_path):
    lines = [line.removeprefix(" " * 8) for line in code.splitlines()]
    child = run_python(PRELUDE + "\n".join(["os.chdir(sys.argv[1])", *lines]), tmp_path)
    assert (child.returncode, child.stderr) == (0, ""), child.stderr


def test_files_writers_and_stores_stay_open(tmp_path):
    code = f"""
        import ctypes, tensorferry as ferry
        names = {list(MOMENTS)}
        files = {{name: ferry.File(name + ".file", "w") for name in names}}
        writers = {{name: ferry.Writer(name + ".writer") for name in names}}
        store = ferry.Store(".")
        store.put("key", b"stored")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(files))  # They are never collected.

        def work(name):
            files[name].write(b"file" * 100_000)
            writers[name].write(b"writer")
            writers[name].close()
            store.get("key", found := bytearray(6)).wait()
            ferry.write(name + ".whole", found)
        """
    run(code, tmp_path)
    for name in MOMENTS:
        assert (tmp_path / f"{name}.file").read_bytes() == b"file" * 100_000
        assert (tmp_path / f"{name}.writer").read_bytes() == b"writer"
        assert (tmp_path / f"{name}.whole").read_bytes() == b"stored"
    assert len(os.listdir(tmp_path)) == 3 * len(MOMENTS)


def test_checkpoints_are_saved(tmp_path):
    ours = require("tensorferry.torch")
    code = """
        import torch, tensorferry.torch as ft
        state = {"a": torch.ones(1 << 20)}

        def work(name):
            ft.save_file(state, name + ".sync.safetensors")
            if name != "__del__":  # By then, pickle can't import and torch can't make a view.
                ft.async_save(state, name + ".async.safetensors")
                ft.save(state, name + ".sync.pt")
                ft.async_save(state, name + ".async.pt")

        ft.async_save(state, "main.pt").add_done_callback(lambda _: work("callback"))
        """
    run(code, tmp_path)
    assert len(os.listdir(tmp_path)) == 4 * len(MOMENTS) + 2
    for path in tmp_path.iterdir():
        load = ours.load if path.suffix == ".pt" else ours.load_file
        assert load(path)["a"].sum() == 1 << 20


def test_an_exit_handler_may_be_the_first_to_import(path):
    code = """
        import atexit, ctypes, sys

        @atexit.register
        def work():
            import tensorferry
            file = tensorferry.File(sys.argv[1], "w")
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
            file.write(bytes(8 << 20))
        """
    child = run_python(code, path)
    assert (child.returncode, child.stderr) == (0, "")
    assert ferry.read(path, bytearray(b"x" * (8 << 20))) == bytes(8 << 20)


@pytest.mark.parametrize("kept", ["", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))"])
def test_a_late_write_that_fails_is_reported(faulty_device_library, path, kept):
    code = f"""
        import atexit, ctypes, sys
        atexit.register(lambda: file.write(bytes(1 << 20)))
        import support, tensorferry
        support.FaultyDevice().errno = {errno.ENOSPC}
        file = tensorferry.File(sys.argv[1], "w")
        {kept}
        """
    child = run_python(code, path, **device_variables(faulty_device_library))
    assert child.stderr.count(os.strerror(errno.ENOSPC)) == 1
    assert str(path) in child.stderr
