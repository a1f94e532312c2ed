"""NVIDIA's own libcufile, which torch's wheels bring, over a stub driver with eight GPUs."""

import json
import os
import re

import pytest
from cli_support import run
from fake_gpu import ROOT, compile_c
from support import noise, run_python
from test_gpu_abi import TOOLKIT, call_names, exported, nvidia_file

PREAMBLE = """
        import ctypes, os, sys
        from fake_gpu import DeviceArray
        import tensorferry as ferry

        os.chdir(sys.argv[1])
        stub = ctypes.CDLL("libcuda.so.1")
        ctypes.c_int.in_dll(stub, "stub_home").value = 3
        contexts = ctypes.c_uint.in_dll(stub, "stub_contexts")
        stub.cuMemAlloc_v2(ctypes.byref(address := ctypes.c_void_p()), 1 << 20)
        memory = (ctypes.c_char * (1 << 20)).from_address(address.value)
        array = DeviceArray(None, address.value, (len(memory),), 3)

        def round_trip(engine):
            ferry.read("data", array.view(0, 4096), engine=engine)
            ferry.read("data", array, engine=engine)
            ferry.write("copy", array, engine=engine)
            assert memory.raw == open("data", "rb").read() == open("copy", "rb").read()
        """


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    cufile = nvidia_file("lib/libcufile.so.0", TOOLKIT / "lib64/libcufile.so.0")
    stub = tmp_path_factory.mktemp("stub") / "libcuda.so.1"

    def build(*flags):
        source = ROOT / "tests/python/support/stub_cuda.c"
        result = compile_c(
            "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", stub, source, *flags
        )
        assert result.returncode == 0, result.stderr

    build()
    theirs = re.findall(rb"\0(cu(?!File)[A-Z]\w+)(?=\0)", cufile.read_bytes())
    names = {*map(bytes.decode, theirs), *call_names("cu(?!File)")} - exported(stub)
    build(*(f"-Wl,--defsym={name}=stub_succeed" for name in names))
    return stub, cufile


@pytest.fixture
def machine(libraries, tmp_path):
    """Its variables. It has no nvidia-fs, and programs run in its folder `work`."""
    for folder in ("proc", "work"):
        (tmp_path / folder).mkdir()
    (tmp_path / "proc/modules").touch()
    (tmp_path / "proc/kallsyms").touch()
    (tmp_path / "work/data").write_bytes(noise(1 << 20))
    stub, cufile = libraries
    return {
        "LD_PRELOAD": str(stub),
        "LD_LIBRARY_PATH": str(cufile.parent),
        "STUB_PROC": str(tmp_path / "proc"),
    }


def check(code, tmp_path, machine):
    child = run_python(PREAMBLE + code, tmp_path / "work", **machine)
    assert child.returncode == 0, child.stderr
    return sorted(os.listdir(tmp_path / "work"))


@pytest.mark.parametrize("has_modules", [True, False])
def test_the_default_touches_one_gpu_and_never_cufile(tmp_path, machine, has_modules):
    if not has_modules:
        (tmp_path / "proc/modules").unlink()
    code = """
        round_trip(None)
        assert contexts.value == 1 << 3
        assert "libcufile" not in open("/proc/self/maps").read()
        """
    assert check(code, tmp_path, machine) == ["copy", "data"]


def test_asking_costs_what_the_manual_says_and_finds_compatibility_mode(tmp_path, machine):
    code = """
        with ferry.Engine() as engine, ferry.registered(array):
            round_trip(engine)
            assert "the nvidia-fs driver is not loaded" in engine.gds_reason, engine.gds_reason
        assert contexts.value == 0xFF
        """
    assert check(code, tmp_path, machine) == ["copy", "cufile.log", "data"]


def test_asking_does_not_hang_without_proc_modules(tmp_path, machine):
    (tmp_path / "proc/modules").unlink()
    code = """
        with ferry.registered(array):
            round_trip(None)
        try:
            ferry.Engine(gds=True)
        except OSError as error:
            assert "/proc/modules" in str(error) and contexts.value == 1 << 3
        else:
            sys.exit("it was not refused")
        """
    assert check(code, tmp_path, machine) == ["copy", "data"]


def allow_p2pdma(tmp_path, machine, **properties):
    (tmp_path / "proc/kallsyms").write_text("ffffffff81000000 T pci_p2pdma_add_resource\n")
    enabled = {"use_pci_p2pdma": True}
    settings = {"properties": enabled | properties, "block": {"nvme": enabled}}
    (tmp_path / "cufile.json").write_text(json.dumps(settings))
    return machine | {"CUFILE_ENV_PATH_JSON": str(tmp_path / "cufile.json")}


def test_p2pdma_counts_as_active_without_nvidia_fs(tmp_path, machine):
    check("ferry.Engine(gds=True)", tmp_path, allow_p2pdma(tmp_path, machine))


def test_cufile_does_not_object_to_an_unnamed_file(tmp_path, machine):
    """It may still refuse the drive, which is no real one, but only after this check."""
    code = """
        try:
            ferry.write("copy", array, engine=ferry.Engine(gds=True))
        except OSError as error:
            assert "cuFileHandleRegister" in str(error) and "5019" not in str(error), error

        fd = os.open(".", os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
        description = (ctypes.c_int64 * 3)(1, fd, 0)
        register = ctypes.CDLL("libcufile.so.0").cuFileHandleRegister
        assert register(ctypes.byref(ctypes.c_void_p()), description) == 5019
        """
    check(code, tmp_path, allow_p2pdma(tmp_path, machine, allow_compat_mode=False))


def test_doctor_leaves_no_log(tmp_path, machine):
    work = tmp_path / "work"
    result = run("doctor", "--json", work, env=os.environ | machine, cwd=work)
    assert "compatibility mode" in json.loads(result.stdout)["checks"]["gpudirect"]["summary"]
    assert os.listdir(work) == ["data"]
