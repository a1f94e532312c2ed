"""Our declarations of CUDA and cuFile, and the fake's, against NVIDIA's headers and libraries.

torch's wheels bring the headers and libcufile. libcuda is the driver's, or the toolkit's stub.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpu import ROOT, SOURCES, compile_c
from support import missing

OURS = "".join((ROOT / "src/gpu" / name).read_text() for name in ("cuda_abi.h", "cufile_abi.h"))
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
NVIDIA_HEADERS = ["-include", "cuda.h", "-include", "cufile.h"]

MEMBERS = {
    "CUDA_MEMCPY2D": """
        srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch dstXInBytes dstY
        dstMemoryType dstHost dstDevice dstArray dstPitch WidthInBytes Height""",
    "CUfileError_t": "err cu_err",
    "CUfileDrvProps_t": """
        nvfs.major_version nvfs.minor_version nvfs.poll_thresh_size nvfs.max_direct_io_size
        nvfs.dstatusflags nvfs.dcontrolflags fflags max_device_cache_size per_buffer_cache_size
        max_device_pinned_mem_size max_batch_io_size max_batch_io_timeout_msecs""",
    "CUfileDescr_t": "type handle.fd handle.handle fs_ops",
}


def nvidia_file(name, *places):
    """The first that a wheel, the toolkit or one of these places has."""
    wheels = [match for entry in sys.path for match in Path(entry).glob(f"nvidia/*/{name}")]
    found = [each for each in [*wheels, TOOLKIT / name, *places] if each.exists()]
    return found[0] if found else missing(f"NVIDIA's {name}")


@pytest.fixture(scope="module")
def their_headers():
    folders = [nvidia_file(f"include/{name}").parent for name in ("cuda.h", "cufile.h")]
    return [*(f"-isystem{folder}" for folder in folders), *NVIDIA_HEADERS]


def evaluate(expressions, directory, *flags):
    """The value of each C expression."""
    lines = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
    source = directory / "values.c"
    source.write_text(f'#include <stdio.h>\n#include "more_abi.h"\nint main(void) {{\n{lines}}}')
    result = compile_c(*flags, "-Werror", "-o", directory / "values", source)
    assert result.returncode == 0, result.stderr
    output = subprocess.check_output(directory / "values", text=True)
    return dict(zip(expressions, map(int, output.split()), strict=True))


def test_signatures(their_headers, tmp_path):
    """more_abi.h declares each call again, which C allows only with the same type."""
    source = tmp_path / "calls.c"
    source.write_text('#include "more_abi.h"\n')
    result = compile_c(*their_headers, "-Werror", "-fsyntax-only", source)
    assert result.returncode == 0, result.stderr

    source.write_text("CUresult cuInit(int);\n")
    assert "conflicting types" in compile_c(*their_headers, "-fsyntax-only", source).stderr


def test_each_name_is_the_one_that_their_headers_choose(their_headers, tmp_path):
    """An older symbol of the same name may take other arguments."""
    names = call_names("cu")
    stems = " ".join(re.sub(r"_v\d+$", "", name) for name in names)
    source = tmp_path / "names.c"
    source.write_text(f"{stems}\n")
    assert compile_c(*their_headers, "-E", "-P", source).stdout.split()[-len(names) :] == names

    uses = "".join(f"(void){name};" for name in names)
    source.write_text(f"void use(void) {{ {uses} }}\n")
    assert compile_c(*their_headers, "-fsyntax-only", source).stderr == ""


def test_constants_and_layouts(their_headers, tmp_path):
    constants = re.findall(r"\b(CU[A-Z_]+) =", OURS)
    types = re.findall(r"^(?:typedef [^{\n]*|.*\} )\b(CU\w+);", OURS, re.M)
    assert {"CU_FILE_SUCCESS", "CUdeviceptr", "CUresult", *MEMBERS} < {*constants, *types}
    assert len(re.findall(r"^typedef struct \{", OURS, re.M)) == len(MEMBERS)
    expressions = constants + [f"{of}({name})" for name in types for of in ("sizeof", "_Alignof")]
    for struct, members in MEMBERS.items():
        for member in members.split():
            expressions += [f"offsetof({struct}, {member})", f"sizeof((({struct} *)0)->{member})"]
    assert evaluate(expressions, tmp_path) == evaluate(expressions, tmp_path, *their_headers)


def test_the_fakes_constants(their_headers, tmp_path):
    pairs = re.findall(r"NV_(\w+) = (\d+)", (SOURCES / "more_abi.h").read_text())
    declared = {name: int(value) for name, value in pairs}
    assert declared
    assert evaluate(declared, tmp_path, *their_headers) == declared


def call_names(prefix):
    names = re.findall(rf"CALL\((?:\w+, )?({prefix}\w+),", OURS)
    assert names
    return names


def exported(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}


def test_libcufile_has_our_symbols():
    library = nvidia_file("lib/libcufile.so.0", TOOLKIT / "lib64/libcufile.so.0")
    assert set(call_names("cuFile")) - exported(library) == set()


def test_libcuda_has_our_symbols():
    """No wheel has libcuda, so a list in one is checked as well as any library that is here."""
    names = set(call_names("cu(?!File)"))
    drivers = [*Path("/usr/lib").glob("*/libcuda.so.1"), *Path("/usr/lib64").glob("libcuda.so.1")]
    for library in [*drivers, *TOOLKIT.glob("lib64/stubs/libcuda.so")]:
        assert names - exported(library) == set()

    # CUPTI lists every driver call that it can trace, under its exported name.
    traced = nvidia_file(
        "include/cupti_driver_cbid.h", TOOLKIT / "extras/CUPTI/include/cupti_driver_cbid.h"
    )
    assert names - set(re.findall(r"CUPTI_DRIVER_TRACE_CBID_(\w+)", traced.read_text())) == set()
