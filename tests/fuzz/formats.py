"""Usage: formats.py TARGET [LIBFUZZER_OPTION...]. Each input gives a result or a FormatError."""

import contextlib
import json
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import atheris
import numpy as np
import seeds

with atheris.instrument_imports(include=["tensorferry"]):
    import tensorferry as ferry
    import tensorferry._verify.paths
    import tensorferry.numpy
    from tensorferry._convert.convert import convert
    from tensorferry._convert.sources import read_contents


def check_and_load(path):
    with contextlib.suppress(ferry.FormatError):
        ferry.verify(path)
    try:
        tensorferry.numpy.load_file(path)
    except TypeError as error:  # A sound file, with a dtype that NumPy lacks.
        assert "NumPy" in str(error)


def safetensors(folder, data):
    """A bare header gets its length and data, which no mutation would keep in step with it."""
    if data.startswith(b"{"):
        size = 0
        with contextlib.suppress(Exception):
            tensors = [each for each in json.loads(data).values() if "data_offsets" in each]
            size = max(0, min(1 << 16, max(int(each["data_offsets"][1]) for each in tensors)))
        data = len(data).to_bytes(8, "little") + data + bytes(size)
    (folder / "input.safetensors").write_bytes(data)
    check_and_load(folder / "input.safetensors")


def zip_archive(folder, data):
    (folder / "input.pt").write_bytes(data)
    ferry.verify(folder / "input.pt")


def shard_index(folder, data):
    (folder / "model.safetensors.index.json").write_bytes(data)
    check_and_load(folder / "model.safetensors.index.json")


def dcp_metadata(folder, data):
    (folder / "dcp/.metadata").write_bytes(data)
    with contextlib.suppress(ferry.FormatError):
        ferry.verify(folder / "dcp")
    list_and_convert(folder / "dcp")


def contents(folder, data):
    """The input is the pickle of a sound archive."""
    with (
        zipfile.ZipFile(seeds.DATA / "0.1.0.pt") as sound,
        zipfile.ZipFile(folder / "input.pt", "w") as changed,
    ):
        for name in sound.namelist():
            changed.writestr(name, data if name.endswith("data.pkl") else sound.read(name))
    list_and_convert(folder / "input.pt")


def list_and_convert(path):
    with contextlib.ExitStack() as files:
        found = read_contents(str(path), files)
        if sum(tensor.size for tensor in found.tensors.values()) < 1 << 20:
            convert(found, str(path.with_name("converted")), "BF16", None, lambda _: None)


def main():
    target = {
        f.__name__: f for f in (safetensors, zip_archive, shard_index, dcp_metadata, contents)
    }[sys.argv.pop(1)]
    folder = Path(tempfile.mkdtemp(dir="."))
    shutil.copytree(seeds.DCP_FOLDER, folder / "dcp")
    for name, shard in seeds.SHARDS.items():
        tensorferry.numpy.save_file({name: np.arange(3)}, folder / shard)

    def test_one_input(data):
        start = time.process_time()
        with contextlib.suppress(ferry.FormatError):
            target(folder, data)
        assert time.process_time() - start < 1

    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
