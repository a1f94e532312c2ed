"""How the switch gets into a process and its children, and that it stays out unless asked for."""

import pytest
from support import run_python


def succeeds(code, *arguments, **variables):
    child = run_python(code, *arguments, **variables)
    assert child.returncode == 0, child.stderr
    return child


@pytest.mark.parametrize("value", ["", "0", "off", "1", "True"])
def test_start_up_imports_nothing_heavy_and_nothing_at_all_when_off(value):
    code = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    before = set(succeeds(code, TENSORFERRY="0").stdout.split())
    added = set(succeeds(code, TENSORFERRY=value).stdout.split()) - before
    assert "tensorferry" not in before
    assert ("tensorferry" in added) == (value in ("1", "True"))
    succeeds("import sys; assert 'tensorferry._native' not in sys.modules", TENSORFERRY=value)
    assert not added & {"torch", "numpy", "safetensors", "typing", "logging", "inspect"}


def test_the_package_is_whole_and_can_undo_the_start_up():
    code = """
        import safetensors, tensorferry
        ours = [safetensors.safe_open]
        tensorferry.uninstall()
        assert safetensors.safe_open not in ours and tensorferry.__version__
        """
    succeeds(code, TENSORFERRY="1")


def test_a_misspelt_switch_is_an_error():
    child = run_python("import safetensors", TENSORFERRY="ture")
    assert "ValueError: TENSORFERRY must be 1 or 0, not 'ture'" in child.stderr


def test_children_follow_and_numpy_needs_no_torch(path):
    code = """
        import multiprocessing, sys
        sys.modules["torch"] = None
        import tensorferry
        tensorferry.install()
        import numpy as np
        from safetensors.numpy import load_file, save_file

        def checksummed_by(method):
            arguments = {"a": np.ones(3)}, sys.argv[1]
            child = multiprocessing.get_context(method).Process(target=save_file, args=arguments)
            child.start()
            child.join()
            assert child.exitcode == 0 and load_file(sys.argv[1])["a"].sum() == 3
            return tensorferry.verify(sys.argv[1]).checksummed

        print(checksummed_by("spawn"), checksummed_by("fork"))
        tensorferry.uninstall()
        print(checksummed_by("spawn"), checksummed_by("fork"))
        """
    assert succeeds(code, path).stdout == "1 1\n0 0\n"


def test_the_first_save_may_come_at_exit_and_our_calls_may_be_assigned_by_hand(tmp_path):
    code = """
        import atexit, io, sys
        import torch

        @atexit.register
        def last():
            torch.save(torch.ones(2), sys.argv[1])
            import tensorferry.torch as ft
            torch.save = torch.serialization.save = ft.save
            torch.load = torch.serialization.load = ft.load
            torch.save(torch.load(sys.argv[1], mmap=True), stream := io.BytesIO())
            print(torch.load(io.BytesIO(stream.getvalue())).tolist())
        """
    child = succeeds(code, tmp_path / "last.pt", TENSORFERRY="1")
    assert (child.stdout, child.stderr) == ("[1.0, 1.0]\n", "")


def test_a_wrapper_of_torchs_names_and_a_torch_that_lacks_what_we_import(tmp_path):
    code = """
        import sys, torch
        import torch.distributed.checkpoint as dcp

        served = torch.load
        torch.load = torch.serialization.load = lambda *args, **kwargs: served(*args, **kwargs)
        torch.save(state := {"a": torch.ones(1)}, f"{sys.argv[1]}/a.pt")
        print(torch.load(f"{sys.argv[1]}/a.pt", mmap=True))

        del dcp.storage.WriteResult
        dcp.save(state, checkpoint_id=sys.argv[1])
        dcp.load(state := {"a": torch.zeros(1)}, checkpoint_id=sys.argv[1])
        print(state)
        """
    child = succeeds(code, tmp_path, TENSORFERRY="1", PYTHONWARNINGS="always::RuntimeWarning")
    assert child.stdout == "{'a': tensor([1.])}\n" * 2
    assert child.stderr.count("RuntimeWarning: tensorferry does not know the layout") == 1


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("deepspeed", "def own(): return 'own'"),
        ("lightning_fabric.files", "def own(): return 'own'"),
        ("lightning_fabric.utilities.cloud_io", "def _load(source=0): return 'own'\nown = _load"),
    ],
)
def test_an_unknown_layout_runs_on_its_own_code_with_one_warning(tmp_path, module, text):
    folder = tmp_path
    for part in module.split("."):
        (folder := folder / part).mkdir()
        (folder / "__init__.py").touch()
    (folder / "__init__.py").write_text(text)
    if "." in module:
        (tmp_path / module.partition(".")[0] / "__init__.py").write_text(f"import {module}")
    code = f"from {module} import own; print(own())"
    child = succeeds(code, TENSORFERRY="1", PYTHONPATH=str(tmp_path), PYTHONWARNINGS="always")
    assert child.stdout == "own\n"
    assert child.stderr.count("RuntimeWarning: tensorferry does not know the layout") == 1
