"""Use an installed tensorferry as a new user would, in a directory that may be written to."""

import argparse
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tensorferry as ferry

parser = argparse.ArgumentParser()
parser.add_argument("--bundled", action="store_true", help="liburing and ISA-L come with it")
parser.add_argument("--frameworks", help="a site-packages with torch and NumPy")
arguments = parser.parse_args()

package = Path(ferry.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()
assert (package / "_native.abi3.so").exists()
assert importlib.metadata.version("tensorferry") == ferry.__version__
assert shutil.which("cc") is None
installed = [str(file) for file in importlib.metadata.files("tensorferry")]
assert not [name for name in installed if "libcuda" in name or "libcufile" in name]

data = os.urandom(5_000_001)
ferry.write("data.bin", data)
assert ferry.read("data.bin", bytearray(len(data))) == data

bench = ["tensorferry", "bench", ".", "--size", "4M", "--loops", "1", "--validate", "--json"]
results = json.loads(subprocess.check_output(bench))["results"]
assert [each["operation"] for each in results] == ["read", "write"]

header = b'{"t":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}'
ferry.write("model.safetensors", len(header).to_bytes(8, "little") + header + b"abc")
assert b"model.safetensors" in subprocess.check_output(
    ["tensorferry", "verify", "model.safetensors"]
)

if arguments.bundled:
    mapped = Path("/proc/self/maps").read_text().splitlines()
    for library, licence in {"liburing": "liburing.txt", "libisal": "isa-l.txt"}.items():
        paths = {line.split()[-1] for line in mapped if library in line}
        assert paths, library
        assert all(path.startswith(sys.prefix) for path in paths), paths
        assert any(name.endswith(f"licenses/{licence}") for name in installed), library

if arguments.frameworks:
    modules = ", ".join(
        f"tensorferry.{name}" for name in ["torch", "numpy", "dcp", "optim", "deepspeed"]
    )
    code = f"import sys; sys.path.append({arguments.frameworks!r}); import {modules}"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (imported.returncode, imported.stdout, imported.stderr) == (0, "", ""), imported
